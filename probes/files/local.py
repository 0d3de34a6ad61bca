"""Finding and decoding files as people really name and save them."""

import hashlib
import io
import json
import os
import shutil
import unicodedata
import uuid
from pathlib import Path

from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.settings import expand_variables

MAX_TEXT_BYTES = 1 << 20


def locate(written: str, folder: Path) -> Path:
    """The path that a user wrote, relative to `folder`. Links are kept: resolving one would leave a virtualenv."""
    text = os.path.expanduser(expand_variables(written))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    # Windows writes backslashes, and macOS stores accents decomposed.
    slashed = text.replace("\\", "/")
    spellings = [text, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    found = next((spelling for spelling in spellings if os.path.exists(folder / spelling)), text)  # noqa: PTH110
    return (folder / found).absolute()


def read_head(path: Path, size: int) -> bytes:
    """The first bytes of a file, with a clear error for the ways in which a file is not really there."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a file. Name the file itself.")
        with path.open("rb") as file:
            head = file.read(size)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Check the path and its permissions.") from None
    if not head:
        raise UserError(f"{path} is empty. Save or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return head


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES, errors: str = "strict") -> str:
    """A small text file, whatever its byte order mark and line endings."""
    data = read_head(path, most_bytes + 1)
    if len(data) > most_bytes:
        limit = f"{most_bytes >> 20} MiB"
        raise UserError(f"{path} is over the limit of {limit} for a text file. Check that it is the right file.")
    try:
        # JSON's rule suits any text: UTF-8, 16 or 32 by the first bytes, and never a guess at a legacy code page.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_or_copy(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), place)
    except OSError:
        shutil.copy(file, place)


def write_whole(path: Path, text: str) -> None:
    """Someone may be reading the file, or serving it, while it is replaced."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
