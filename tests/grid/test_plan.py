"""The real ttnn, on its mock device."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from bitwatch import sweep_grid
from bitwatch.probes.grid import family
from bitwatch.probes.grid.session import ConvSession
from bitwatch.probes.runtimes.machine import has_tenstorrent_card
from bitwatch.probes.runtimes.tenstorrent.mock import BOARDS
from bitwatch.probes.runtimes.tenstorrent.target import Target

from grid_support import by_cell, real_ttnn, statuses
from support import cli, findings, strict_json

pytestmark = pytest.mark.slow
no_card = pytest.mark.skipif(has_tenstorrent_card() or "TT_METAL_SIMULATOR" in os.environ, reason="there is a device")
KINDS = "H,W,Tauto,auto,autoT,autoBS,h2,h3T,w2,T3x7,R8x8,R12x10,R5x11"


def own_ttnn():
    return real_ttnn()[0]


def test_the_known_table_of_a_p150():
    # Those that fail come first, since they must leave nothing behind. The settings are those of a user with a card.
    names = "R2x2,H,T13x8,base,T12x8,T11x8,R7x9,h4,h17"
    settings = {"TT_METAL_SIMULATOR": "/missing.so", "TT_METAL_CACHE": str(Path("cards").absolute())}
    done = cli("grid", "--shape", "6,16,44,512", "--candidates", names, "--plan", "p150", "--json", **settings)
    cells = {each["cell"]: each for each in strict_json(done.stdout)["results"]}
    assert done.returncode == 0 and not any(each["comparisons"] or each["timings"] for each in cells.values())
    keys = ("shard_shape", "grid", "orientation", "peak_l1_bytes")
    assert {name: [cells[name]["details"][key] for key in keys] for name in ("base", "T12x8", "T11x8")} == {
        "base": [[448, 64], [8, 10], "row_major", 710_528],
        "T12x8": [[352, 64], [12, 8], "column_major", 562_800],
        "T11x8": [[384, 64], [11, 8], "column_major", 620_160],
    }
    refused = {"T13x8": "Invalid shard grid", "R2x2": "Out of Memory", "H": "beyond max L1 size", "h17": "slices (17)"}
    for name, cell in cells.items():
        assert cell["status"] == ("infeasible" if name in refused else "planned")
        assert refused.get(name, "fits") in cell["reason"] and not re.search("TT_FATAL|backtrace", cell["reason"])
    said = {(name, each["kind"]): each["message"] for name, cell in cells.items() for each in cell["findings"]}
    assert list(said) == [("T12x8", "stock_card"), ("R7x9", "grid")]
    assert "11x10" in said["T12x8", "stock_card"] and "8x9" in said["R7x9", "grid"]
    assert cells["h4"]["details"]["shard_shape"] is None and len(cells["h4"]["details"]["slices"]) == 4
    assert cells["T11x8"]["details"]["chain"]["fits"] and "same_bits" not in cells["T11x8"]["details"]["chain"]
    assert not list(Path().iterdir())


def test_an_n150_has_fewer_cores():
    cells = by_cell(sweep_grid("1,36,32,256", "R8x8,R8x9,R9x8", plan="N150"))
    assert [each.status for each in cells.values()] == ["planned", "planned", "planned", "infeasible"]
    assert "8x8 free" in findings(cells["R8x9"], "stock_card") and not findings(cells["R8x8"], "stock_card")


def test_a_base_that_does_not_fit_leaves_all_unverified_but_says_what_fits():
    outcome = sweep_grid("1,1024,1024,64", "auto", plan="p150")
    assert statuses(outcome) == {"base": "unverified", "auto": "unverified"} and outcome.exit_code == 3
    assert [each.fits for each in outcome.results] == [False, True] and "Out of Memory" in outcome.results[1].reason


@pytest.mark.parametrize(
    "keys",
    [
        {"shape": "2,14,14,1024", "out_channels": 256, "kernel": 1, "padding": 0},
        {
            "shape": "1,7,9,40",
            "out_channels": 24,
            "dilation": 2,
            "padding": "0,1,2,3",
            "groups": 2,
            "activation": "none",
        },
        {"shape": "1,28,28,128", "act_block_h": 96},
        {"shape": "1,224,224,3", "out_channels": 64, "kernel": 7, "stride": 2, "padding": 3},
        {"shape": "1,224,224,3", "out_channels": 192, "kernel": 16, "stride": 16, "padding": 0},
        {"shape": "1,28,28,96", "groups": 96, "activation": "gelu"},
        {"shape": "1,32,32,128", "dtype": "bfloat8_b", "act_block_h": 96, "activation": "silu"},
        {"shape": "1,8,8,64", "dtype": "float32", "fp32_accumulate": True, "activation": "sigmoid"},
        {"shape": "1,1,500,64", "kernel": "1,5", "padding": "0,2", "activation": "relu6", "fidelity": "lofi"},
        {"shape": "1,14,14,256", "weights_dtype": "bfloat8_b", "double_buffer": False, "activation": "tanh"},
        {"shape": "1,14,14,256", "kernel": 1, "padding": 0, "candidates": "all"},
        pytest.param({"shape": "6,16,44,512", "candidates": "all"}, marks=pytest.mark.full),
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_every_kind_of_candidate_fits_or_says_why_not(keys):
    outcome = sweep_grid(**{"candidates": KINDS, "plan": "p150"} | keys)
    assert [each.reason for each in outcome.results if each.status not in ("planned", "infeasible")] == []
    assert all(each.measures["peak_l1_bytes"] > 0 for each in outcome.results if each.fits)
    assert len(outcome.results) == (241 if "candidates" in keys else 14)


@dataclass(frozen=True)
class TrustedMock(Target):
    computes = True


@pytest.mark.parametrize("keys", [{}, {"out_channels": 24, "stride": 2, "dtype": "bfloat8_b"}], ids=["chained", "odd"])
def test_the_numeric_path_runs_on_the_real_ttnn_and_the_reference_exposes_the_mocks_zeros(keys, monkeypatch):
    monkeypatch.setattr(family.Target, "of", lambda _: TrustedMock("mock", BOARDS["p150"]))
    requests, ask = [], ConvSession.ask
    monkeypatch.setattr(ConvSession, "ask", lambda *given, **more: (requests.append(given[2]), ask(*given, **more))[1])
    base, sliced = sweep_grid("1,14,14,256", "h2", **keys).results
    assert (base.status, base.details["reference"]["relative_error"], sliced.status) == ("mismatch", 1, "unverified")
    assert sliced.fits and not base.findings and requests.count("scrub") == 3 + (not keys)


@no_card
def test_with_no_card_nothing_is_verified(tmp_path, monkeypatch):
    for side in (None, f"python={own_ttnn()}"):
        outcome = sweep_grid("1,8,8,32", "T2x2", **({"ttnn": side} if side else {}))
        assert statuses(outcome) == {"base": "unverified", "T2x2": "unverified"} and outcome.exit_code == 3
        assert "no Tenstorrent card" in outcome.results[1].reason and "--plan" in outcome.results[1].reason


@pytest.mark.parametrize("posing_as", ["a card", "a simulator"])
def test_a_mock_that_the_user_set_up_is_not_taken_for_a_device(posing_as, tmp_path, monkeypatch):
    for name, value in Target.of("p150").variables([own_ttnn()], tmp_path).items():
        monkeypatch.setenv(name, value or "")
    if posing_as == "a simulator":
        monkeypatch.setattr(family.Target, "of", lambda _: Target("simulator"))
    outcome = sweep_grid("1,8,8,32", "T2x2", ttnn=f"python={own_ttnn()}")
    assert set(statuses(outcome).values()) == {"unverified"} and "read back" in outcome.results[0].reason


@pytest.mark.full
def test_two_releases_side_by_side():
    outcome = sweep_grid("6,16,44,512", "T11x8", plan="p150", ttnn=["0.80.0", "0.81.1"])
    assert statuses(outcome) == dict.fromkeys(["base", "T11x8", "base@0.81.1", "T11x8@0.81.1"], "planned")
    assert [each.message[:14] for each in outcome.summaries] == ["On ttnn 0.80.0", "On ttnn 0.81.1"]
