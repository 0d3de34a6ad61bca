"""An evaluation set: the cases in the files and folders that a probe's `inputs` names, read one at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from bitwatch.probes.cases.case import GENERATED, Case, read_case
from bitwatch.probes.cases.text import is_text, read_lines
from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.files.ordering import natural_key
from bitwatch.probes.files.tensors import SUFFIXES
from bitwatch.probes.keys import NonEmpty
from bitwatch.probes.result import Dataset, Finding

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

MOST_CASES = 100_000
MOST_SOURCES_NAMED = 20
_ONNX_TEST_FILE = re.compile(r"(input|output)_\d+\.pb")  # as in the test_data_set_N folders of ONNX's model zoo


def _as_sources(written: Any) -> Any:
    if isinstance(written, list | tuple) and not written:
        raise ValueError("the list is empty. Name a file or a folder, or leave it out.")
    return [written] if isinstance(written, str) else list(written) if isinstance(written, tuple) else written


Sources = Annotated[list[NonEmpty], BeforeValidator(_as_sources), AfterValidator(lambda each: [*dict.fromkeys(each)])]
"""The type of the key `inputs`: one path, or a list of them."""


@dataclass(frozen=True)
class EvaluationSet:
    paths: Mapping[str, Path]
    """Each file or folder on this machine, by how the probe writes it."""
    tokenizer: Callable[[], "CompiledTokenizer | None"] = lambda: None
    findings: list[Finding] = field(default_factory=list)
    """Complete once the cases have been read."""

    @property
    def has_text(self) -> bool:
        return any(is_text(file) for path in self.paths.values() for file in files_of(path))

    def dataset(self, sha256: str, cases: int, types: dict[str, str]) -> Dataset:
        return Dataset(sources=list(self.paths)[:MOST_SOURCES_NAMED], sha256=sha256, cases=cases, inputs=types)

    def __iter__(self) -> Iterator[Case]:
        """A lone tensor file's case has no name, and every other has one of its own."""
        short = {written: PurePosixPath(written).name or written for written in self.paths}
        times = Counter(short.values())
        count = 0
        for written, path in self.paths.items():
            source = short[written] if times[short[written]] == 1 else written
            for case in self._cases_in(path):
                if path.name == f"{written}.npz":  # arrays from Python, whose temporary file means nothing to the user
                    case = replace(case, origin=written)
                count += 1
                if count > MOST_CASES:
                    raise UserError(f"{path} takes the inputs over the limit of {MOST_CASES:,} cases. Use a sample.")
                yield _within(source, case) if len(self.paths) > 1 else case

    def of_numbers(self) -> Iterator[Case]:
        """For a family that has no tokenizer."""
        for case in self:
            if case.text is not None:
                raise UserError(f"{case.origin} is text, which only ort can tokenize. Save the token ids as tensors.")
            yield case

    def _cases_in(self, path: Path) -> Iterator[Case]:
        if not path.is_dir():
            yield from read_lines(path) if is_text(path) else [read_case(path, str(path))]
            return
        if any(_ONNX_TEST_FILE.fullmatch(file.name) for file in _listed(path)):
            yield _folder_case(path)
            return
        entries = _entries(path)
        if not entries:
            raise UserError(
                f"{path} holds no case. Save each in it as a tensor file ({', '.join(SUFFIXES)}), or name a text file."
            )
        if unread := [file.name for file in _listed(path) if file not in entries]:
            finding = Finding(kind="inputs", message=f"In {path}, these are no cases: {listing(unread, 4)}.")
            if finding not in self.findings:
                self.findings.append(finding)
        for entry in entries:
            cases = [_folder_case(entry)] if entry.is_dir() else self._cases_in(entry)
            yield from (_within(entry.name, case) for case in cases)


def sources_in_words(sources: Sequence[str] | None) -> str:
    """For the fact `inputs`."""
    return listing(sources, 5) if sources else GENERATED


def files_of(path: Path) -> list[Path]:
    """Those that a worker needs of one source."""
    if not path.is_dir():
        return [path]
    return [file for entry in _entries(path) for file in (_tensor_files(entry) if entry.is_dir() else [entry])]


def _within(source: str, case: Case) -> Case:
    return replace(case, name=f"{source}, {case.name}" if case.name else source)


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(
            (each for each in folder.iterdir() if not each.name.startswith(".") and each.name != "__MACOSX"),
            key=lambda each: natural_key(each.name),
        )
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error}. Check the path and its permissions.") from None


def _tensor_files(folder: Path) -> list[Path]:
    return [file for file in _listed(folder) if file.suffix.lower() in SUFFIXES and not file.is_dir()]


def _entries(folder: Path) -> dict[Path, None]:
    """Text beside tensor files is taken for a note on them."""
    listed = _listed(folder)
    tensors = [each for each in listed if (_tensor_files(each) if each.is_dir() else each.suffix.lower() in SUFFIXES)]
    return dict.fromkeys(tensors or [each for each in listed if is_text(each) and not each.is_dir()])


def _folder_case(folder: Path) -> Case:
    """One case with a file for each input."""
    files = [file for file in _tensor_files(folder) if not file.name.startswith("output_") or file.suffix != ".pb"]
    tensors: dict[str, Any] = {}
    for file in files:
        for name, array in read_case(file).tensors.items():
            if tensors.setdefault(name, array) is not array:
                raise UserError(
                    f'{folder} is read as one case, and has "{name}" twice. For a folder of cases, name it in inputs.'
                )
    return Case(tensors, str(folder), is_unnamed=all(_ONNX_TEST_FILE.fullmatch(file.name) for file in files))
