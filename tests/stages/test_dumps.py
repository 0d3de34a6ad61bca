"""Sides that are files, and the rules of the verdict."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bitwatch import UserError
from bitwatch.probes.stages.trace import Stage

from stages_support import compare, dump, kinds, statuses
from support import cli, findings


def test_dumps_go_by_stem_in_natural_order():
    for folder, wrong in (("old", 1), ("new", 2)):
        dump(folder, layer10=[wrong], layer2=[wrong], layer1=[1], **{"layer1.conv": [1]})
        dump(f"{folder}/tail", out=np.ones(2, ml_dtypes.bfloat16))
    for litter in (".DS_Store", "._layer1.npy", "notes.txt"):
        Path("new", litter).write_text("litter")
    Path("new/tail/loop").symlink_to("..")
    result = compare("old", "new")
    assert list(statuses(result)) == ["layer1", "layer1.conv", "layer2", "layer10", "tail/out"]
    assert (result.cause["stage"], findings(result, "skipped").endswith(": notes.txt.")) == ("layer2", True)


def test_an_archive_is_a_side_and_keeps_its_order():
    np.savez("old.npz", z=[1.0], a=[1.0])
    np.savez("new.npz", a=[2.0], z=[2.0])
    assert compare("old.npz", "new.npz").cause["stage"] == "z"


@pytest.mark.parametrize("blank", [[0, 0], [np.nan, np.nan], [np.inf, np.nan], []])
def test_stages_that_hold_nothing_prove_nothing(blank):
    for folder in ("old", "new"):
        dump(folder, input=[1, 2], a=blank, b=blank)
    assert compare("old", "new").status == "unverified"
    for folder in ("old", "new"):
        dump(folder, b=[3, 4])
    assert compare("old", "new").status == "identical"


def test_the_default_is_exact_and_a_stage_can_have_its_own_tolerance():
    dump("old", a=[0.0, 1], b=[1, 2])
    dump("new", a=[-0.0, 1], b=[1, 2.5])
    assert statuses(compare("old", "new")) == {"a": "mismatch", "b": "mismatch"}
    for key in ("output_tolerance", "stage_tolerance"):
        result = compare("old", "new", tolerance="default", **{key: {"b*": {"atol": 1.0}}})
        assert (result.status, result.cause["stage"]) == ("close", "a")


def test_a_folder_may_be_named_like_an_option():
    result = compare(dump("name=v1", a=[1]), dump("run,lr=0.1", a=[1]) + ",name=next")
    assert (result.status, result.cell) == ("identical", "next")


def test_another_type_or_layout_is_a_mismatch_unless_conversion_is_asked_for():
    image = np.arange(1, 121, dtype=np.float32).reshape(2, 3, 4, 5)
    rows = image.transpose(0, 2, 3, 1)
    dump("old", half=image, flat=image, last=image, scrambled=image, rounded=image + 0.01)
    dump("new", half=image.astype("f2"), flat=rows.reshape(1, 1, -1, 3), last=rows, scrambled=image.reshape(rows.shape))
    dump("new", rounded=(image + 0.01).astype(ml_dtypes.bfloat16))
    assert set(statuses(compare("old", "new")).values()) == {"mismatch"}
    result = compare("old", "new", convert=True, tolerance="default")
    assert statuses(result) == dict.fromkeys(("flat", "half", "last"), "identical") | {
        "rounded": "close",
        "scrambled": "mismatch",
    }
    assert "converted" in kinds(result)


def test_a_dump_that_cannot_be_compared_keeps_the_rest_from_passing():
    for folder in ("old", "new"):
        Path(dump(folder, a=[1]), "b.pt").write_text(folder)
    assert compare("old", "new").status == "unverified"
    assert compare("old", "new", ignore="b").status == "identical"


def test_one_folder_on_both_sides_is_pointed_out():
    Path("link").symlink_to(dump("old", a=[1]))
    assert "shows nothing" in findings(compare("old", "link"), "same_side")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "no such file or folder"),
        (["absent.py:f"], "no such file"),
        (["empty"], "holds no dumps"),
        (["cut"], "cut short"),
        (["twice"], 'two dumps of the stage "a"'),
        (["old,python="], "is not a side"),
    ],
)
def test_a_bad_side_is_refused(arguments, words):
    Path("empty").mkdir()
    Path(dump("cut"), "a.npy").write_bytes(Path(dump("old", a=[1, 2]), "a.npy").read_bytes()[:-1])
    Path(dump("twice", a=[1]), "a.tensorbin").write_text("x")
    with pytest.raises(UserError, match=words):
        compare("old", *arguments)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"only": "conv*"}, "no stage matches"),
        ({"stage_tolerance": {"b": "exact"}}, "no stage matches"),
        ({"ignore": "*"}, "leaves no stage"),
        ({"shape": "1,x"}, "is not a shape"),
        ({"shape": [0]}, "each 1 or more"),
        ({"shape": [1 << 20, 1 << 20]}, "at most"),
        ({"shape": [1], "inputs": "old/a.npy"}, "Keep one"),
        ({"plan": "p300"}, "p150"),
        ({"inputs": ""}, "it is empty"),
        ({"prefix": ""}, "is not a side"),
        ({"runtime": " "}, "exactly one value"),
        ({"runtime": "latest", "ttnn": "latest"}, "older spelling"),
        ({"ttnn": "newest"}, "is not a version"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(UserError, match=words):
        compare(dump("old", a=[1]), "old", **settings)


@pytest.mark.slow
def test_a_long_table_shows_the_stages_around_the_cause():
    for folder in ("old", "new"):
        dump(folder, **{f"s{number}": [1 + (folder == "new" and number == 100)] for number in range(200)})
    done = cli("stages", "old", "new")
    assert (done.returncode, ">  s100 " in done.stdout, "stages 96 to 175 of 200" in done.stdout) == (1, True, True)


def test_masked_logits_in_another_type_still_flag_a_gross_error():
    dump("old", logits=np.float32([-1e9, 1, 2, 3]))
    dump("new", logits=np.float32([-1e9, 1, 2, -3]).astype(ml_dtypes.bfloat16))
    assert compare("old", "new", convert=True, tolerance="default").status == "mismatch"


def test_a_dumps_fingerprint_is_of_its_values_and_not_of_their_order_in_memory():
    square = np.float32([[1, 2], [3, 4]])
    plain, by_columns, transposed = (
        Stage.dumped("a", lambda array=array: array).digest for array in (square, np.asfortranarray(square), square.T)
    )
    assert plain == by_columns != transposed
