"""How often a healthy upgrade fails with no inputs given, and how often it gets a finding on an edge case or memory.

The models are the zoo's, and those that ship in the onnx package. Words on the command line choose among their names.
Exits 1 if any cell fails.
"""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

from bitwatch import UserError, compare_ort

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from zoo.models import MODELS, STORED, releases_for

RELEASES = "1.20.1", ["1.23.2", "1.27.0", "1.32.0"]
FINDINGS = ("edge_case", "nondeterministic", "overwritten", "memory", "leak")


def models(words: list[str]) -> Iterator[tuple[str, str, Path, tuple[str, list[str]]]]:
    def is_chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    data = Path(onnx.__file__).parent / "backend" / "test" / "data"
    for path in sorted([*data.glob("light/*.onnx"), *data.glob("*/*/model.onnx")]):
        if is_chosen(name := f"onnx/{path.parent.name if path.stem == 'model' else path.stem}"):
            yield "onnx", name, path, RELEASES
    for name, model in MODELS.items():
        if is_chosen(f"zoo/{name}") and (name in STORED or not model.is_tiny):
            yield "tiny zoo" if model.is_tiny else "real zoo", name, model.path, releases_for(model)


def main() -> int:
    counts: dict[str, Counter[str]] = {}
    for group, name, path, (baseline, candidates) in models(sys.argv[1:]):
        own = counts.setdefault(group, Counter())
        try:
            results = compare_ort(path, baseline, candidates, timing=False).results
        except UserError as error:
            print(f"{name}: refused. {error}")
            continue
        for result in results:
            kinds = {finding.kind for finding in result.findings}.intersection(FINDINGS)
            own.update(["cells", "failed" if result.status.fails else result.status.value, *kinds])
            own["cases"] += int(result.measures.get("cases", 0))
            said = [result.reason] if not result.status.agrees else []
            for line in (*said, *(finding.message for finding in result.findings if finding.kind in kinds)):
                print(f"{name} / {result.cell}: {result.status}. {line[:400]}", flush=True)
    columns = ("cells", "cases", "failed", "unverified", *FINDINGS)
    print(f"\n| Models | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for group, own in counts.items():
        print(f"| {group} | {' | '.join(f'{own[column]:,}' for column in columns)} |")
    return int(any(own["failed"] for own in counts.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["BITWATCH_HOME"] = home
        sys.exit(main())
