import json
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bitwatch import UserError, diff_files
from bitwatch.probes.numerics.formats import FORMATS

from support import CASES, cli, findings, strict_json

KINDS = ("npy", "npz", "safetensors", "pb")
SAFETENSORS = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
SAFETENSORS |= {"int64": "I64", "bool": "BOOL", "float16": "F16"}


def save(name, array):
    path = Path(name)
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".npz":
        np.savez_compressed(path, x=array)
    elif path.suffix == ".pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(array, "x"), path)
    else:
        entry = {"dtype": SAFETENSORS[array.dtype.name], "shape": array.shape, "data_offsets": [0, array.nbytes]}
        header = json.dumps({"x": entry, "__metadata__": {"format": "pt"}}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + array.tobytes())
    return path


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", SAFETENSORS)
def test_every_kind_of_file_holds_every_type(kind, dtype):
    left = np.array([[0, 1, 2], [3, 4, 6]]).astype(FORMATS[dtype].dtype)
    right = left.copy()
    right[1, 0] = 0
    untyped = dtype if dtype == "float8_e4m3fn" else None
    [found] = diff_files(save("a.pb", left), save(f"b.{kind}", right), dtype=untyped).results[0].comparisons
    assert (found.dtype, found.candidate_dtype, found.differing, found.worst_index) == (dtype, dtype, 1, [1, 0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(kind, shape):
    array = np.ones(shape, np.float32)
    assert diff_files(save("a.npy", array), save(f"b.{kind}", array)).results[0].status == "identical"


@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_byte_order_and_memory_order_change_nothing(kind):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    other = save(f"é b.{kind}", np.asfortranarray(array.astype(">f4")))
    assert diff_files(save("a.npy", array), other).results[0].status == "identical"


def test_a_tensor_on_one_side_only_is_a_mismatch():
    np.savez("a.npz", x=[1.0], y=[2.0])
    np.savez("b.npz", x=[1.0], z=[2.0])
    [result] = diff_files("a.npz", "b.npz").results
    assert {each.name: each.status for each in result.comparisons} == {
        "x": "identical",
        "y": "mismatch",
        "z": "mismatch",
    }


def test_nothing_to_compare_is_no_pass():
    np.savez("a.npz")
    assert diff_files("a.npz", "a.npz").exit_code == 3


def test_a_diff_is_only_about_bits_so_nan_on_both_sides_is_identical():
    path = save("a.npy", np.full(3, np.nan))
    [result] = diff_files(path, path).results
    assert result.status == "identical"
    assert "both sides" in findings(result, "all_nan")


def test_zeros_on_both_sides_get_a_finding():
    path = save("a.npy", np.zeros(3))
    assert "both sides" in findings(diff_files(path, path).results[0], "all_zero")


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused_wherever_it_is_cut(kind):
    whole = save(f"a.{kind}", np.arange(8, dtype=np.float32))
    for length in range(whole.stat().st_size):
        Path(f"cut.{kind}").write_bytes(whole.read_bytes()[:length])
        with pytest.raises(UserError, match=f"cut.{kind}"):
            diff_files(whole, f"cut.{kind}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_or_read_and_never_crashes(kind):
    whole, rng, refused = save(f"a.{kind}", np.arange(4, dtype=np.float32)), random.Random(kind), 0
    for _ in range(400):
        data = bytearray(whole.read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path(f"bad.{kind}").write_bytes(data)
        try:
            diff_files(whole, f"bad.{kind}")
        except UserError:
            refused += 1
    assert refused


def test_files_that_hold_more_or_other_than_they_seem():
    with Path("two.npy").open("wb") as file:
        np.save(file, [1.0])
        np.save(file, [2.0])
    np.save("pickle.npy", np.array([{}], object))
    np.save("fp8.npy", np.ones(2, ml_dtypes.float8_e4m3fn))
    np.save("dates.npy", np.array(["2020"], "datetime64[D]"))
    Path("lfs.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("model.pb").write_bytes((CASES / "pad_maxpool" / "model.onnx").read_bytes())
    Path("a.csv").write_text("1,2")
    with zipfile.ZipFile("torch.npz", "w") as archive:
        archive.writestr("data.pkl", "x")
    for name, cause in {
        "two.npy": "more data follows",
        "pickle.npy": "pickled",
        "fp8.npy": "--dtype",
        "dates.npy": "datetime64",
        "lfs.npz": "git lfs pull",
        "model.pb": "not an ONNX TensorProto",
        "a.csv": "not a tensor file",
        "torch.npz": "not a .npy array",
        "absent.npy": "no such file",
    }.items():
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            diff_files(name, name)


def test_the_command():
    save("a.npy", np.array([1, np.inf, -1.7e308]))
    save("b.npy", np.array([np.nan, np.inf, 1.7e308]))
    done = cli("diff", "a.npy", "b.npy", "--json")
    document = strict_json(done.stdout)
    assert (done.returncode, document["format"], document["results"][0]["status"]) == (1, 1, "mismatch")
    assert document["results"][0]["comparisons"][0]["nan_mismatches"] == 1
    assert "bits flipped" in cli("diff", "a.npy", "b.npy").stdout
    assert cli("diff", "a.npy", "a.npy").returncode == 0
    refused = cli("diff", "a.npy", "c.npy", "--json")
    assert refused.returncode == 2
    assert "c.npy" in refused.stderr
    assert "results" not in strict_json(refused.stdout)
    assert strict_json(cli("diff", "a.npy", "--json").stdout)["exit_code"] == 2


def test_names_stay_text_in_the_terminal():
    np.savez("[red]a.npz", **{"\x1b[2J[/bold]": [1.0]})
    output = cli("diff", "[red]a.npz", "[red]a.npz").stdout
    assert "\x1b" not in output
    assert "\\x1b[2J[/bold]" in output
    assert output.count("[red]a.npz") == 4


def test_agreement_on_mostly_nan_or_infinity_gets_a_finding():
    path = save("a.npy", np.array([np.inf, np.nan, 1]))
    assert "both sides" in findings(diff_files(path, path).results[0], "nonfinite")


@pytest.mark.parametrize("masks", [3, 900])
def test_a_masks_own_rounding_hides_no_gross_error(masks):
    logits = np.random.default_rng(0).standard_normal(1000, np.float32)
    logits[:masks] = -1e9
    rounded = np.nextafter(logits, np.float32(0))
    assert diff_files(save("a.npy", logits), save("b.npy", rounded)).results[0].findings == []
    rounded[-1] += 5
    assert diff_files("a.npy", save("c.npy", rounded)).results[0].status == "mismatch"


def test_a_peaked_softmax_whose_tail_is_flushed_gets_no_finding():
    peaked, flushed = np.float16([1, 2e-7, 1e-7, 3e-7]), np.float16([0.9995, 0, 0, 0])
    [result] = diff_files(save("a.npy", peaked), save("b.npy", flushed)).results
    assert (result.status, result.findings) == ("close", [])


def test_the_lowest_float_as_a_mask_does_not_widen_the_default_tolerance():
    logits = np.random.default_rng(0).standard_normal(1000, np.float32)
    logits[:3] = np.finfo(np.float32).min
    masked = save("a.npy", logits)
    [flipped] = diff_files(masked, save("b.npy", np.concatenate([logits[:3], -logits[3:]]))).results
    [rounded] = diff_files(masked, save("c.npy", np.concatenate([logits[:3], logits[3:] + np.float32(1e-6)]))).results
    assert flipped.status == "mismatch"
    assert (rounded.status, rounded.findings) == ("close", [])
