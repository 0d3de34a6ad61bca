"""A final output that holds no number is no pass, however healthy the stages before it. A mask of -inf is healthy."""

import numpy as np
import pytest

from stages_support import compare, dump, write
from support import cli

OK, NAN, INF, MASK = (np.float32([value, value]) for value in (1, np.nan, np.inf, -np.inf))
PRELUDE = """
OK, NAN, INF, MASK = (np.float32([value, value]) for value in (1, np.nan, np.inf, -np.inf))
FIRST = [("a", OK), ("b", OK), ("c", OK)]
def new():
    """


def judged(body, **settings):
    write(PRELUDE + body)
    return compare("net.py:new", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "lost"),
    [
        ("yield from FIRST; yield 'z', MASK", "z"),
        ("yield from FIRST; yield 'z', (INF, OK)", "z.0"),
        ("yield from FIRST; yield {'boxes': NAN, 'scores': OK}", "boxes"),
        ("yield from FIRST; yield 'mask', NAN", "mask"),
        ("yield from FIRST; return NAN", "output"),
        ("yield from FIRST; yield 'logits', NAN; yield 'best', NAN.argmax(keepdims=True) + 1", "logits"),
        ("return dict(FIRST, boxes=NAN, scores=OK)", "boxes"),
        ("return INF, OK, OK", "0"),
    ],
)
def test_any_part_of_the_final_value_counts(body, lost):
    result = judged(body)
    assert (result.status, result.reason.startswith(f"{lost}: all NaN"), result.fingerprints) == (
        "unverified",
        True,
        {},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "yield from FIRST; yield 'bias', MASK; yield 'healed', NAN; yield 'z', OK",
        "yield from FIRST; yield 'z', np.float32([np.nan, -np.inf, 1])",
        "yield from FIRST; yield 'z', {'logits': OK, 'attention_mask': MASK}",
        "return dict(FIRST, bias=MASK, z=OK)",
    ],
)
def test_what_only_leads_up_to_it_does_not(body):
    assert judged(body).status == "identical"


def test_the_command_exits_3_and_a_mismatch_still_outranks_it():
    write(PRELUDE + "yield from FIRST; yield 'z', NAN")
    assert cli("stages", "net.py:new", "net.py:new").returncode == 3
    assert compare(dump("old", a=OK, b=OK, c=OK + 1, z=NAN)).status == "mismatch"


@pytest.mark.slow
def test_with_stages_left_out_the_last_that_is_compared_counts_unless_it_may_be_a_mask():
    body = "yield from FIRST; yield 'bias', MASK; yield 'y', NAN; yield 'z', NAN"
    assert judged(body, ignore="z").status == "unverified"
    assert judged(body, ignore=["y", "z"]).status == judged(body, only="a").status == "identical"


@pytest.mark.slow
def test_in_isolated_mode_and_within_a_tolerance_too():
    write("""
        def old(x, step=0):
            for name in "abc":
                x = x + np.float32(step)
                yield name, x
            yield "z", x * np.nan
        def new(x): return old(x, 0.01)
    """)
    assert compare(shape=[4], isolated=True, tolerance={"atol": 0.1}).status == "unverified"


@pytest.mark.parametrize(
    ("stages", "status"),
    [
        ({"s9": OK, "s10": NAN}, "unverified"),
        ({"s9": OK, "s10": MASK}, "unverified"),
        ({"logits": NAN, "stem": OK}, "unverified"),
        ({"conv": NAN, "input": OK, "mask": MASK}, "unverified"),
        ({"z.0": INF, "z.1": OK}, "unverified"),
        ({"scores": NAN, "stem": OK}, "unverified"),
        ({"decoder": NAN, "layer1": OK}, "unverified"),
        ({"s9": OK, "s10": []}, "unverified"),
        ({"logits": OK, "mask": MASK}, "identical"),
        ({"z.bias": MASK, "z.sum": OK}, "identical"),
        ({"s9": NAN, "s10": OK}, "identical"),
    ],
)
def test_among_dumps_the_names_tell_which_is_final(stages, status):
    assert compare(*(dump(folder, a=OK, b=OK, **stages) for folder in ("old", "new"))).status == status


def test_against_a_folder_the_code_tells():
    write(PRELUDE + "yield 'z', MASK; yield from FIRST[1:]; yield 'a', np.load('old/a.npy')")
    assert compare(dump("old", z=MASK, b=OK, c=OK, a=OK)).status == "identical"
    assert compare(dump("old", a=NAN)).status == "unverified"


def test_the_keys_of_an_attention_layer_are_values_like_any_other():
    for last, status in ((OK, "identical"), (NAN, "unverified")):
        assert compare(*(dump(each, **{"l1.keys": OK, "l2.keys": last}) for each in ("old", "new"))).status == status
