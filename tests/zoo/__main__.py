"""From tests/, `python -m zoo NAME...` builds models and prints their folders.

`--store` rewrites tests/data/zoo, and `--demo` the demo's language model.
"""

import shutil
import sys

from zoo.models import DATA, MODELS, STORED, build_storyteller

if sys.argv[1:] == ["--store"]:
    for name in sorted(STORED):
        built = MODELS[name].build()
        shutil.rmtree(DATA / name, ignore_errors=True)
        shutil.copytree(built, DATA / name)
elif sys.argv[1:] == ["--demo"]:
    build_storyteller(DATA.parents[2] / "flows" / "data" / "storyteller")
else:
    for name in sys.argv[1:]:
        print(MODELS[name].build(), flush=True)
