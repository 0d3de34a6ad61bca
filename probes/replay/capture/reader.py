"""Finding the launches of a capture, and reading one with its allocations, pointers, textures and surfaces."""

import dataclasses
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.replay.capture.files import CaptureFiles, Dump, check_same, check_size, names_in
from bitwatch.probes.replay.capture.launch import (
    CHANNEL_TYPES,
    LAUNCH_FOLDER,
    LONGEST_NAME,
    MAX_ARGUMENT_BYTES,
    TYPE_WORDS,
    Allocation,
    Image,
    Launch,
    Pointer,
    names_kernel,
    shape_problem,
    type_named,
)
from bitwatch.probes.replay.capture.manifest import REMEDY, Line, Manifest, with_conditions
from bitwatch.probes.replay.capture.tensor_maps import MAP_BYTES, DescribedMap, TensorMap


@dataclass(frozen=True)
class LaunchFolder:
    sequence: int
    kernel: str
    folder: Path
    files: CaptureFiles = field(compare=False, repr=False)


def list_launches(capture: Path) -> list[LaunchFolder]:
    """In the order in which they ran. `capture` may also be its replay/ folder, or one launch's folder."""
    if not os.path.exists(capture):  # noqa: PTH110 - Path.exists raises on a name that is too long
        raise UserError(f"{capture}: no such folder. Check the path.")
    if capture.name == "manifest.txt":
        capture = capture.parent
    if not capture.is_dir():
        raise UserError(f"{capture} is a file, and a capture is a folder. Unpack it, or name the folder with replay/.")
    if launches := _launches_in(capture / "replay", capture):
        return launches
    inside = capture.resolve()
    if launches := _launches_in(inside, inside.parent):
        return launches
    if LAUNCH_FOLDER.fullmatch(inside.name) and (inside / "manifest.txt").exists():
        return [launch for launch in _launches_in(inside.parent, inside.parent.parent) if launch.folder == inside]
    below = [name for name in names_in(capture) if os.path.isdir(capture / name / "replay")]  # noqa: PTH112
    remedy = f"Name one of the captures in it: {listing(below)}." if below else "Name a capture's folder."
    raise UserError(f"{capture} has no launch: no folder such as replay/replay-000001-KERNEL. {remedy}")


def launch_numbers(capture: Path) -> dict[LaunchFolder, int]:
    """Each one's place, from 1, among its kernel's launches. It stays the same when other kernels come and go."""
    counts: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return {launch: next(counts[launch.kernel]) for launch in list_launches(capture)}


def select_launches(capture: Path, kernel: str | None, frames: Sequence[int] = ()) -> list[tuple[int, LaunchFolder]]:
    """Each with its frame: its 1-based place among the launches whose kernel's name contains `kernel`."""
    launches = list_launches(capture)
    matching = [launch for launch in launches if (kernel or "") in launch.kernel]
    if not matching:
        names = listing((one_line(name, 120) for name in dict.fromkeys(launch.kernel for launch in launches)), 24)
        raise UserError(f'{capture}: no kernel\'s name contains "{one_line(kernel, 120)}". The kernels are: {names}.')
    for frame in frames:
        if not 1 <= frame <= len(matching):
            of = f' of "{one_line(kernel, 120)}"' if kernel else ""
            choices = f"The frames are 1 to {len(matching)}" if len(matching) > 1 else "The only frame is 1"
            raise UserError(f"{capture}: there is no frame {frame}{of}. {choices}.")
    return [(frame, matching[frame - 1]) for frame in sorted(set(frames)) or range(1, len(matching) + 1)]


def read_launch(folder: LaunchFolder) -> Launch:
    """Checks the whole launch, but loads only its manifest and arguments."""
    manifest = Manifest(folder.folder / "manifest.txt")
    named, shape, packed = manifest.required("kernel"), manifest.required("launch"), manifest.required("args")
    if not names_kernel(folder.kernel, named.text):
        raise named.error(f'the kernel is "{one_line(named.text, 120)}", but the folder is that of "{folder.kernel}"')
    gx, gy, gz, bx, by, bz, shared_bytes = shape.numbers
    grid, block = (gx, gy, gz), (bx, by, bz)
    if problem := shape_problem(grid, block, shared_bytes):
        raise shape.error(problem)
    if packed.numbers[0] > MAX_ARGUMENT_BYTES:
        raise packed.error(f"{packed.text} bytes of arguments are over the limit of {MAX_ARGUMENT_BYTES}")
    arguments, file = b"", folder.folder / "args.bin"
    if packed.numbers[0] or file.exists():
        check_size(file, packed.numbers[0], packed)
        arguments = file.read_bytes()
    for (sequence, kernel), image in folder.files.orphans.items():
        if sequence == folder.sequence:
            raise named.error(f'launch {sequence} is of this kernel, but {image} says "{kernel}"')
    dumps = folder.files.dumps(folder.sequence, named.text)
    allocations = _read_allocations(manifest, dumps)
    launch = Launch(manifest.file, folder.sequence, named.text, grid, block, shared_bytes, arguments, allocations)
    launch = dataclasses.replace(launch, pointers=_read_pointers(manifest, arguments, allocations, dumps))
    launch = dataclasses.replace(launch, images=_read_images(manifest, launch, dumps, folder.files))
    return with_conditions(_with_tensor_maps(launch, manifest), manifest)


def _launches_in(replay: Path, root: Path) -> list[LaunchFolder]:
    files, launches = CaptureFiles(root, replay), {}
    for name in names_in(replay):
        if (parts := LAUNCH_FOLDER.fullmatch(name)) and (folder := replay / name).is_dir():
            sequence, kernel = int(parts[1]), parts[2]
            if (sequence, kernel) in launches:
                raise UserError(f"{replay} has two folders for launch {sequence} of {kernel}. {REMEDY}")
            launches[sequence, kernel] = LaunchFolder(sequence, _whole_name(kernel, folder), folder, files)
    return [launches[key] for key in sorted(launches)]


def _whole_name(kernel: str, folder: Path) -> str:
    if len(kernel) < LONGEST_NAME:
        return kernel
    try:
        written = Manifest(folder / "manifest.txt").required("kernel").text
    except UserError:  # raised again if this launch is read
        return kernel
    return written if names_kernel(kernel, written) else kernel


def _read_allocations(manifest: Manifest, dumps: Sequence[Dump]) -> tuple[Allocation, ...]:
    lines: dict[int, Line] = {}
    for line in manifest.every("alloc"):
        if (earlier := lines.setdefault(int(line.words[0]), line)) is not line:
            raise line.error(f"line {earlier.number} already has an allocation {line.words[0]}")
    folder = manifest.file.parent
    for name in names_in(folder):
        if (stored := re.fullmatch(r"alloc-([0-9]+)\.bin", name)) and int(stored[1]) not in lines:
            raise manifest.lacks(f'an "alloc" line for {name}')
    _check_places(list(lines.values()))
    after: dict[int, list[Path]] = defaultdict(list)
    bases = {_span(line)[0] for line in lines.values()}
    for dump in dumps:
        if dump.parts["base"]:
            if (base := int(dump.parts["base"], 16)) not in bases:
                raise manifest.lacks(f'an "alloc" line for {dump.file}')
            after[base].append(dump.file)
    types, symbols = _types(manifest, lines), _symbols(manifest, lines)
    allocations = []
    for index, line in sorted(lines.items()):
        (base, size), before = _span(line), folder / f"alloc-{index}.bin"
        for file in (before, *after[base]):
            check_size(file, size, line)
        for copy in after[base][1:]:
            check_same(after[base][0], copy, f"allocation {index}")
        image = after[base][0] if after[base] else None
        allocations.append(Allocation(index, base, size, before, image, types.get(index), symbols.get(index)))
    return tuple(allocations)


def _read_pointers(
    manifest: Manifest, arguments: bytes, allocations: Sequence[Allocation], dumps: Sequence[Dump]
) -> tuple[Pointer, ...]:
    by_index = {allocation.index: allocation for allocation in allocations}
    pointers = {}
    for line in manifest.every("pointer"):
        offset, index, delta = line.numbers
        allocation = by_index[_known(index, by_index, line)]
        # C lets a pointer stand just past the end.
        if delta > allocation.size:
            raise line.error(f"the pointer is {delta} bytes into allocation {index}, which has {allocation.size}")
        if (stored := _word_at(line, arguments)) != allocation.base + delta:
            raise line.error(f"the pointer is {allocation.base + delta:#x}, but args.bin has {stored:#x} there")
        pointers[offset] = Pointer(offset, index, delta)
    for dump in dumps:
        if dump.parts["base"] and dump.offset not in pointers:
            address = int(dump.parts["base"], 16) + int(dump.parts["delta"], 16)
            if int.from_bytes(arguments[dump.offset : dump.offset + 8], "little") == address:
                raise manifest.lacks(f'a "pointer {dump.offset}" line for {dump.file}')
    return tuple(pointers[offset] for offset in sorted(pointers))


def _with_tensor_maps(launch: Launch, manifest: Manifest) -> Launch:
    """A map is known by its bytes, wherever a kernel copies it. A blank one among the arguments is given some."""
    arguments, maps = bytearray(launch.arguments), list[DescribedMap]()
    for line in manifest.every("tensormap"):
        found = _read_tensor_map(line, launch)
        if found.holder is None and not any(found.data):
            found = dataclasses.replace(found, data=found.meaning.encoded())
            arguments[found.offset : found.offset + MAP_BYTES] = found.data
        if any(each.data == found.data and each.meaning != found.meaning for each in maps):
            raise line.error("an earlier line gives the same 128 bytes another meaning")
        maps.append(found)
    return dataclasses.replace(launch, arguments=bytes(arguments), tensor_maps=tuple(maps))


def _read_tensor_map(line: Line, launch: Launch) -> DescribedMap:
    if not re.fullmatch(r"(args|[0-9]{1,20})( [0-9]{1,20}){3}", " ".join(line.words[:4])):
        raise line.error('it is cut or malformed: the form is "tensormap HOLDER OFFSET I DELTA SETTINGS"')
    by_index = {allocation.index: allocation for allocation in launch.allocations}
    holder = None if line.words[0] == "args" else _known(int(line.words[0]), by_index, line)
    offset, index, delta = map(int, line.words[1:4])
    if delta > (tensor := by_index[_known(index, by_index, line)]).size:
        raise line.error(f"the tensor starts {delta} bytes into allocation {index}, which has {tensor.size}")
    if offset + MAP_BYTES > (size := len(launch.arguments) if holder is None else by_index[holder].size):
        raise line.error(f"{MAP_BYTES} bytes at offset {offset} are outside the {size} that should hold them")
    try:
        meaning = TensorMap.from_settings(line.words[4:], tensor.base + delta)
    except ValueError as error:
        raise line.error(str(error)) from None
    if meaning.problem:
        raise line.error(f"no driver makes this tensor map: {meaning.problem}")
    if holder is None:
        return DescribedMap(None, offset, launch.arguments[offset : offset + MAP_BYTES], index, meaning)
    data = np.fromfile(by_index[holder].before, np.uint8, MAP_BYTES, offset=offset)
    return DescribedMap(holder, offset, data.tobytes(), index, meaning)


def _word_at(line: Line, arguments: bytes) -> int:
    """The 8 bytes at the offset with which the line starts."""
    offset = int(line.words[0])
    if offset + 8 > len(arguments):
        raise line.error(f"8 bytes at offset {offset} are outside args.bin, which has {len(arguments)}")
    return int.from_bytes(arguments[offset : offset + 8], "little")


def _known(index: int, allocations: Mapping[int, object], line: Line) -> int:
    if index not in allocations:
        raise line.error(f"there is no allocation {index}")
    return index


def _span(line: Line) -> tuple[int, int]:
    return int(line.words[1], 16), int(line.words[2])


def _check_places(lines: Sequence[Line]) -> None:
    for line in lines:
        base, size = _span(line)
        if base == 0 or base + size >= 1 << 64:
            raise line.error("the allocation is at address 0, or ends past the last 64-bit address")
    for low, high in itertools.pairwise(sorted(lines, key=_span)):
        base, size = _span(low)
        if base + max(size, 1) > _span(high)[0]:
            first, second = sorted((low, high), key=lambda line: line.number)
            raise second.error(f"allocation {second.words[0]} overlaps that of line {first.number}")


def _types(manifest: Manifest, allocations: Mapping[int, Line]) -> dict[int, str]:
    types: dict[int, str] = {}
    for line in manifest.every("dtype"):
        index, word = _known(int(line.words[0]), allocations, line), line.words[1]
        if not (name := type_named(word)):
            remedy = f"Write one of {listing(TYPE_WORDS.values(), 24)}."
            raise line.error(f'"{one_line(word, 40)}" is not a type', remedy)
        if types.setdefault(index, name) != name:
            raise line.error(f"allocation {index} already has the type {types[index]}", "Keep one of the lines.")
    return types


def _symbols(manifest: Manifest, allocations: Mapping[int, Line]) -> dict[int, str]:
    symbols: dict[int, str] = {}
    places: dict[str, int] = {}
    for line in manifest.every("symbol"):
        name, index = line.words[0], _known(int(line.words[1]), allocations, line)
        if symbols.setdefault(index, name) != name or places.setdefault(name, index) != index:
            raise line.error(f"an earlier line already names this variable or allocation {index}")
    return symbols


def _read_images(manifest: Manifest, launch: Launch, dumps: Sequence[Dump], files: CaptureFiles) -> tuple[Image, ...]:
    lines = {(line.key, line.numbers[0]): line for line in manifest.every("texture", "surface")}
    handles = {place: _word_at(line, launch.arguments) for place, line in lines.items()}
    # Two arguments may hold one handle, and then one file serves both.
    saved: dict[tuple[str, int], list[Dump]] = {}
    for dump in dumps:
        if key := dump.parts["kind"]:
            if (key, dump.offset) not in lines:
                raise manifest.lacks(f'a "{key} {dump.offset}" line for {dump.file}')
            saved.setdefault((key, handles[key, dump.offset]), []).append(dump)
    pointed = {pointer.offset for pointer in launch.pointers}
    images = []
    for (key, offset), line in sorted(lines.items(), key=lambda item: item[0][1]):
        handle = handles[key, offset]
        if handle == 0 or offset in pointed:
            raise line.error(f"args.bin has {'a pointer' if handle else 'zero'} at offset {offset}, and no handle")
        if (key, handle) not in saved:
            name = f"launch-{launch.sequence:03}-{launch.kernel}-arg{offset:03}-{key}-*.bin"
            raise line.error(f"this {key} has no image: {files.root / 'dump' / name} is missing")
        first, *copies = saved[key, handle]
        shape = _shape(first, line)
        for copy in copies:
            if _shape(copy, line) != shape:
                raise UserError(f"{first.file} and {copy.file} are one {key}, but differ in shape. {REMEDY}")
            check_same(first.file, copy.file, f"the {key} {handle:#x}")
        kind: Literal["texture", "surface"] = "texture" if key == "texture" else "surface"
        bilinear = files.samplers.is_bilinear(launch.sequence, launch.kernel, handle) if kind == "texture" else None
        images.append(Image(kind, offset, handle, *shape, first.file, bilinear))
    return tuple(images)


def _shape(dump: Dump, line: Line) -> tuple[int, int, int, int]:
    width, height, channels, code = (int(dump.parts[part]) for part in ("width", "height", "channels", "format"))
    if code not in CHANNEL_TYPES:
        raise UserError(f"{dump.file}: the image format {code} is unknown. The formats are {listing(CHANNEL_TYPES)}.")
    if not (width and height and 1 <= channels <= 4):
        raise UserError(f"{dump.file}: an image has at least one texel, of 1 to 4 channels. {REMEDY}")
    check_size(dump.file, width * height * channels * np.dtype(CHANNEL_TYPES[code]).itemsize, line)
    return width, height, channels, code
