"""Reading 2-D textures, and reading and writing 2-D surfaces. Each is found by its handle.

Textures have one level, clamp to their edge, and take float coordinates as normalised. On a surface, `.b` counts x in
bytes, and `.p` in texels, which it converts.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.arithmetic.table import FORMULAS
from bitwatch.probes.replay.capture.launch import Image, Launch
from bitwatch.probes.replay.instructions.memory import side_by_side
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, Inexact
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.machine.memory import Part, Region
from bitwatch.probes.replay.ptx.syntax import Brackets, Malformed, Operand, Pair
from bitwatch.probes.replay.ptx.types import B32, F32, S32, U64, Modifiers, PtxType, Unsupported

_WEIGHT_STEPS = 256  # a texture unit holds a weight in 8 fraction bits
Fetch = Callable[[Array, Array], Array]
"""Four channels for each x and y."""


def blank_surfaces(launch: Launch) -> dict[int, Region]:
    return {
        image.handle: Region(image.label, 0, np.zeros(image.file.stat().st_size, np.uint8), is_output=True)
        for image in reversed(launch.images)
        if image.kind == "surface"
    }


def _handle_and_coordinates(decoder: Decoder, operand: Operand, kind: PtxType) -> tuple[Reader, Reader, Reader]:
    if not isinstance(operand, Brackets) or len(operand.items) < 2:
        raise Malformed(f"{decoder.statement.instruction} needs [image, {{x, y}}]")
    if len(operand.items) > 2:
        raise Unsupported("a separate sampler is not supported")
    if len(coordinates := decoder.elements(operand.items[1])) not in (2, 4):
        raise Malformed("a 2-D image needs two coordinates")
    x, y = (decoder.reader(each, kind) for each in coordinates[:2])
    return decoder.reader(operand.items[0], U64), x, y


def _by_image(lanes: Lanes, kind: str, handles: Array) -> Iterator[tuple[Image, Array]]:
    """Each image, and the rows of the threads that name it."""
    for handle in np.unique(handles).tolist():
        image = next((each for each in lanes.batch.launch.images if (each.kind, each.handle) == (kind, handle)), None)
        if image is None:
            raise Unsupported(f"the capture has no {kind} with the handle {handle:#x}")
        yield image, np.flatnonzero(lanes.each(handles) == handle)


def _query(decoder: Decoder) -> Step:
    """txq and suq."""
    what = decoder.modifiers.required("width", "height")
    kind = "texture" if decoder.statement.opcode == "txq" else "surface"
    decoder.modifiers.required("b32")
    target, place = decoder.operands(2)
    handle, write = decoder.address(place, "global"), decoder.writer(target, B32)

    def run(lanes: Lanes) -> None:
        sizes = np.empty(lanes.count, np.uint32)
        for image, rows in _by_image(lanes, kind, handle(lanes)):
            sizes[rows] = getattr(image, what)
        write(lanes, sizes)

    return run


def _fetcher(image: Image, kind: PtxType, shift: list[Array]) -> Fetch:
    texels = np.asarray(np.memmap(image.file, image.dtype, "r")).reshape(-1, image.channels)
    as_integers = kind.kind in ("signed", "unsigned")
    if as_integers and image.format == 16:
        raise Unsupported("reading a texture of halves as integers is not supported")

    def fetch(x: Array, y: Array) -> Array:
        x, y = np.clip(x + shift[0], 0, image.width - 1), np.clip(y + shift[1], 0, image.height - 1)
        found = texels.take(y * image.width + x, axis=0)
        if as_integers:
            found = found.view(np.int32) if image.format == 32 else found
        elif found.dtype.kind != "f":
            found = np.maximum(found / np.float32(np.iinfo(found.dtype).max), np.float32(-1))
        channels = np.zeros((len(found), 4), np.int32 if as_integers else np.float32)
        channels[:, 3] = 1
        channels[:, : image.channels] = found
        return channels

    return fetch


def _scaled(coordinates: Array, size: int) -> Array:
    scaled: Array = np.clip(np.nan_to_num(coordinates * np.float32(size)).astype(np.float64), -size - 16, 2 * size + 16)
    return scaled


def _between(scaled: Array) -> tuple[Array, Array, Array]:
    """The texel before each position, the next one's weight, and whether that had to be rounded."""
    steps = (scaled - 0.5) * _WEIGHT_STEPS
    first, weight = np.divmod(np.rint(steps).astype(np.int64), _WEIGHT_STEPS)
    return first, weight[:, None] / _WEIGHT_STEPS, steps != np.rint(steps)


def _filtered(fetch: Fetch, across: Array, down: Array) -> tuple[Array, Array]:
    """The values, and which of them hang on how a texture unit rounds, which is not published."""
    (x, right, rough_x), (y, below, rough_y) = _between(across), _between(down)
    total = np.full((len(x), 4), -0.0)
    for dy, row in enumerate((1 - below, below)):
        for dx, column in enumerate((1 - right, right)):
            total += np.where(row * column > 0, row * column * fetch(x + dx, y + dy), -0.0)
    values = total.astype(np.float32)
    return values, (rough_x | rough_y)[:, None] | (values != total)


def _texture(decoder: Decoder) -> Step:
    modifiers, gathers = decoder.modifiers, decoder.statement.opcode == "tld4"
    channel = "rgba".index(modifiers.required(*"rgba")) if gathers else None
    # With one level, a level of detail and gradients all choose the same texels.
    skipped = 0 if gathers else {"level": 1, "grad": 2}.get(modifiers.optional("base", "level", "grad") or "", 0)
    modifiers.required("2d")
    packed = modifiers.required("v4", "v2") == "v2"
    kind = modifiers.type(*(("f16x2",) if packed else ("f32", "f16", "s32", "u32")))
    coordinate = modifiers.type(*(("f32",) if gathers else ("f32", "s32")))
    target, place, *rest = decoder.operands(*range(2 + skipped, 5 + skipped))
    extra = rest[skipped:]
    if isinstance(target, Pair) or len(extra) > 1 or len(decoder.elements(extra[0] if extra else target)) < 2:
        raise Unsupported("depth comparison and residency are not supported")
    handle, *coordinates = _handle_and_coordinates(decoder, place, coordinate)
    shifts = [decoder.reader(each, S32) for offset in extra for each in decoder.elements(offset, 2)]
    writers = [decoder.writer(each, kind) for each in decoder.elements(target, 2 if packed else 4)]
    flag, is_float = decoder.inexact_source(Inexact.APPROXIMATE), kind.kind in ("float", "packed")

    def run(lanes: Lanes) -> None:
        values = np.empty((lanes.count, 4), np.float32 if is_float else np.int32)
        rough = np.zeros((lanes.count, 4), bool)
        for image, rows in _by_image(lanes, "texture", handle(lanes)):
            x, y, *shift = (lanes.each(read(lanes))[rows] for read in (*coordinates, *shifts))
            fetch = _fetcher(image, kind, shift or [np.zeros(1, int)] * 2)
            if coordinate is not F32:
                values[rows] = fetch(x.astype(int), y.astype(int))
                continue
            x, y = _scaled(x, image.width), _scaled(y, image.height)
            if channel is not None:
                x, y = _between(x)[0], _between(y)[0]
                corners = (fetch(x + dx, y + dy)[:, channel] for dx, dy in ((0, 1), (1, 1), (1, 0), (0, 0)))
                values[rows] = np.stack(list(corners), axis=1)
            elif image.bilinear and is_float:
                values[rows], rough[rows] = _filtered(fetch, x, y)
            else:
                values[rows] = fetch(np.floor(x).astype(int), np.floor(y).astype(int))
            if image.bilinear is None and channel is None:
                note = f"run.log gives no sampler for {image.label}, so it was read without filtering."
                lanes.batch.state.notes[f"sampler {image.offset}"] = note
        results = values.astype(np.float16).view(kind.storage) if kind.name.startswith("f16") else values
        for write, column in zip(writers, results.T.copy(), strict=True):
            write(lanes, column)
        if rough.any():
            lanes.inexact = (rough[:, ::2] | rough[:, 1::2] if packed else rough).T * flag(lanes) | lanes.inexact

    return run


class _SurfaceAccess:
    def __init__(self, decoder: Decoder, place: Operand, *modes: str) -> None:
        modifiers, self.stores = decoder.modifiers, decoder.statement.opcode == "sust"
        self.formatted = modifiers.required(*modes) == "p"
        modifiers.required("2d")
        modifiers.optional("ca", "cg", "cs", "cv", "wb", "wt")
        self.count = modifiers.vector("v2", "v4")
        self.kind = modifiers.type("b32") if self.formatted else modifiers.type("b8", "b16", "b32", "b64")
        self.beyond_edge = modifiers.required("trap", "clamp", "zero")
        self.handle, *self.coordinates = _handle_and_coordinates(decoder, place, S32)

    def parts(self, lanes: Lanes) -> Iterator[tuple[Image, Array, Part]]:
        """Each surface, the rows of the threads whose access counts, and where in it those fall."""
        for image, rows in _by_image(lanes, "surface", self.handle(lanes)):
            texel = image.channels * image.dtype.itemsize
            width, pitch = texel if self.formatted else self.kind.size * self.count, texel * image.width
            x, y = (lanes.each(read(lanes))[rows].astype(int) for read in self.coordinates)
            x *= texel if self.formatted else 1
            if (astray := x % width != 0).any():
                at = astray.argmax()
                problem = f"accesses {width} bytes at the misaligned byte {x[at]} of a row of {image.label}"
                raise Fault(lanes.threads[rows[at]], "misaligned", problem)
            inside = (x >= 0) & (x + width <= pitch) & (y >= 0) & (y < image.height)
            if self.beyond_edge == "trap" and not inside.all():
                at = inside.argmin()
                problem = f"accesses byte {x[at]} of row {y[at]}, out of bounds of {image.label}"
                raise Fault(lanes.threads[rows[at]], "out_of_bounds", problem)
            if self.beyond_edge == "clamp" and width <= pitch:
                x, y = np.clip(x, 0, (pitch // width - 1) * width), np.clip(y, 0, image.height - 1)
                inside[:] = True
            if not inside.all() and self.stores:
                note = f"Stores beyond the edge of {image.label} were dropped, as .{self.beyond_edge} asks."
                lanes.batch.state.notes[f"edge {image.offset}"] = note
            if not self.formatted and pitch % self.kind.size:
                raise Unsupported(f"the rows of {image.label} are no whole number of .{self.kind.name} words")
            if inside.any():
                region = lanes.batch.state.surfaces[image.handle]
                yield image, rows[inside], Part(region, None, (y * pitch + x)[inside])


def _converted(values: Array, image: Image) -> Array:
    if image.format == 32:
        return values
    if image.format == 16:
        halves: Array = FORMULAS["cvt"](Modifiers(["rz", "f16", "f32"]), 1).compute(values.view(np.float32))
        return halves
    limits = np.iinfo(image.dtype.name)
    within = np.clip(np.nan_to_num(values.view(np.float32).astype(np.float64)), -1 if limits.min else 0, 1)
    return np.rint(within * limits.max).astype(limits.dtype).view(np.uint8)


def _surface_store(decoder: Decoder) -> Step:
    place, source = decoder.operands(2)
    access, statement = _SurfaceAccess(decoder, place, "b", "p"), decoder.statement
    elements = decoder.elements(source, access.count)
    sources = [(decoder.reader(each, access.kind), decoder.flags_reader(each)) for each in elements]

    def run(lanes: Lanes) -> None:
        for image, rows, part in access.parts(lanes):
            for index, (read, flags_of) in enumerate(sources[: image.channels if access.formatted else None]):
                values, inexact = lanes.each(read(lanes))[rows], flags_of(lanes)
                words = side_by_side([_converted(values, image) if access.formatted else values])
                words = words.view(f"u{words.itemsize}")
                flags = EXACT if inexact is EXACT else lanes.each(inexact)[rows, None]
                word = part._replace(offsets=part.offsets + index * words.itemsize)
                type_name = image.dtype.name if access.formatted else words.dtype.name
                lanes.memory.write(word, lanes.threads[rows], words, flags, type_name, statement)

    return run


def _surface_load(decoder: Decoder) -> Step:
    target, place = decoder.operands(2)
    access = _SurfaceAccess(decoder, place, "b")
    kind = access.kind
    writers = [decoder.writer(each, kind) for each in decoder.elements(target, access.count)]

    def run(lanes: Lanes) -> None:
        shape = (access.count, lanes.count)
        values, flags = np.zeros(shape, kind.storage), np.zeros(shape, np.uint8)
        for image, rows, part in access.parts(lanes):
            note = "A capture does not hold its earlier contents, so they count as zero."
            lanes.batch.state.notes[f"surface {image.offset}"] = f"The kernel reads {image.label}. {note}"
            for index in range(access.count):
                words, inexact = part.region.read(part.offsets + index * kind.size, kind.storage, 1)
                values[index, rows], flags[index, rows] = words[:, 0], inexact.ravel()
        for write, row in zip(writers, values, strict=True):
            write(lanes, row)
        if flags.any():
            lanes.inexact = flags | lanes.inexact

    return run


IMAGES: dict[str, Builder] = {
    "tex": _texture,
    "tld4": _texture,
    "txq": _query,
    "suld": _surface_load,
    "suq": _query,
    "sust": _surface_store,
}
