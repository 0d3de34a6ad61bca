from pathlib import Path

import pytest

from bitwatch import UserError
from bitwatch.probes.files.local import read_text


def written(data):
    Path("a.txt").write_bytes(data)
    return Path("a.txt")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_reads_the_same_however_it_was_saved(encoding, mark, ending):
    text = "# café\n\nname = '模型'\n"
    assert read_text(written((mark + text.replace("\n", ending)).encode(encoding))) == text


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_legacy_code_page_is_refused_with_its_line_and_never_guessed(mark):
    path = written(mark + "a\r\nb\r\né = 1".encode("cp1252"))
    with pytest.raises(UserError, match="line 3: the text is not UTF-8"):
        read_text(path)
    assert read_text(path, errors="replace") == "a\nb\n\ufffd = 1"
