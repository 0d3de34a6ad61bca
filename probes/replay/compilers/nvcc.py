"""CUDA source to PTX, and the names of its kernels as the source writes them."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.files.local import read_head, read_text
from bitwatch.probes.replay.capture.corpus import MAX_PTX_BYTES
from bitwatch.probes.replay.capture.launch import Capability
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.progress import progress

COMPILE_SECONDS = 600
DEFAULT_CAPABILITY = (8, 0)
_NAMES_A_TARGET = re.compile(r"-arch|--gpu-architecture|-gencode|--generate-code")


def is_cuda_source(path: Path) -> bool:
    return path.suffix.lower() == ".cu"


def source_files(source: Path) -> list[Path]:
    """A kernel's file, and the headers that it includes in quotes and that lie where those say."""
    read_head(source, 1)
    found = [source]
    for file in found if is_cuda_source(source) else ():
        names = re.findall(r'^\s*#\s*include\s*"([^"\n]+)"', read_text(file, MAX_PTX_BYTES, "replace"), re.MULTILINE)
        headers = dict.fromkeys(Path(os.path.normpath(file.parent / name)) for name in names)
        found += [each for each in headers if each not in found and each.is_file() and each.stat().st_size]
    return found


def compile_cuda(source: Path, flags: Sequence[str], capability: Capability | None, ptx: Path) -> None:
    """With line information, and for that GPU unless the flags name another. Their paths start beside the source."""
    read_head(source, 1)
    if not (nvcc := shutil.which("nvcc")):
        raise Unavailable(f"{source} needs nvcc, which is not on PATH. Install CUDA, or give the kernel as PTX.")
    major, minor = capability or DEFAULT_CAPABILITY
    target = [] if any(map(_NAMES_A_TARGET.match, flags)) else [f"-arch=sm_{major}{minor}{'a' * (major >= 9)}"]
    progress(f"compiling {one_line(source.name, 120)}")
    # nvcc hands file names to a shell, which would act on these characters.
    if re.search(r'[$`"\\]', str(source)):
        raise UserError(f"{source}: nvcc cannot compile a file whose path has $, `, \\ or a double quote. Rename it.")
    command = [nvcc, "-ptx", "-lineinfo", *target, *flags, "-o", str(ptx), f"./{source.name}"]
    try:
        with Child(command, source.parent) as child:
            status, log = child.finish(COMPILE_SECONDS)[0], child.log_from(0)
    except ChildDied as death:
        raise Unavailable(f"nvcc did not finish {source}: {death}") from None
    if status or not ptx.exists():
        errors = [line for line in log.splitlines() if re.search(r"\b(error|fatal)\b", line)]
        raise UserError(f"{source} does not compile: {one_line(' '.join(errors[:3]) or log, 600)}")


def source_name(entry: str) -> str:
    """`ns::scale` for `_ZN2ns5scaleIfEEvPT_`: without its template arguments and parameters."""
    if not (mangled := re.match(r"_Z(N?)L?", entry)):
        return entry
    parts, at = [], mangled.end()
    while length := re.match(r"L?([0-9]{1,4})", entry[at:]):
        start = at + length.end()
        parts.append(entry[start : (at := start + int(length[1]))])
        if not mangled[1]:
            break
    return "::".join(part for part in parts if not part.startswith(("_GLOBAL__N", "_INTERNAL"))) or entry
