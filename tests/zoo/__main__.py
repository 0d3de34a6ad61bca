"""From tests/, `python -m zoo NAME...` builds models and prints their folders; `--store` rewrites tests/data/zoo."""

import shutil
import sys

from zoo.models import DATA, MODELS, STORED

if sys.argv[1:] == ["--store"]:
    for name in sorted(STORED):
        built = MODELS[name].build()
        shutil.rmtree(DATA / name, ignore_errors=True)
        shutil.copytree(built, DATA / name)
else:
    for name in sys.argv[1:]:
        print(MODELS[name].build(), flush=True)
