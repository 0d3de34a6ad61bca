"""Each kind of file, as its own library writes it."""

import json
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from weights.checkpoints import compare, faults, kinds, nudged, save, transformer, weights, write_shards

from bitwatch.flows.jobs import job_context
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint
from bitwatch.probes.files.location import Location

from support import findings, save_model

W, B = weights(4, 6, seed=0), weights(6, seed=1)
LINEAR = "g (float[1, 4] x) => (float[1, 6] y) { t = MatMul(x, w) y = Add(t, b) }"


def read(path):
    with job_context() as context:
        return {each.name: each.array for each in Checkpoint(Location(str(Path(path).absolute())), context).tensors}


@pytest.mark.parametrize(
    "name",
    "everything.pt everything_legacy.pth protocol_4.pt recent_types.pt training.ckpt plain_legacy.bin bare.pt".split(),
)
def test_the_reader_agrees_with_torch(name, saved):
    found = {f"{key} {array.dtype} {list(array.shape)}": array.tobytes() for key, array in read(saved / name).items()}
    assert found == {label: data.tobytes() for label, data in np.load(saved / f"{name}.npz").items()}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_casts_by_torch_are_close(dtype, saved):
    assert compare(saved / "uncast.pt", saved / f"cast_torch.{dtype}.pt").details["counts"] == {"cast": 2}


def test_a_training_checkpoint_has_more_than_its_model(saved):
    result = compare(saved / "training.ckpt", saved / "plain.bin")
    assert {(kind, name.split(".")[0]) for kind, name in faults(result)} == {("dropped", "optimizer")}
    result = compare(saved / "training.ckpt", saved / "plain.bin", ignore=["optimizer.*", "3.bias"])
    assert (result.status, result.details["counts"]) == ("identical", {"renamed": 8})
    assert "optimizer.param_groups, epoch" in findings(result, "not_tensors")
    assert result.details["ignored"]["candidate"] == ["3.bias"]


def test_a_numpy_scalar_is_no_tensor(saved):
    assert compare(saved / "numpy_scalar.pt", saved / "bare.pt").details["not_tensors"]["baseline"] == ["accuracy"]


def test_tensors_that_share_memory_are_tied_and_slices_of_it_are_not(saved):
    once = {"left": read(saved / "bare.pt")["tensor"]}
    assert compare(saved / "tied.pt", once).details["counts"] == {"same": 1, "tied": 2}
    assert compare(once, saved / "tied.pt").details["counts"] == {"same": 1, "tied": 2}
    assert faults(compare(saved / "tied.pt", {"left": nudged(once["left"])})) == {("changed", "left")}
    assert faults(compare(saved / "tied.pt", once | {"right": nudged(once["left"])})) == {("changed", "right")}
    assert faults(compare(saved / "halves.pt", {"left": once["left"][:3]})) == {("dropped", "right")}


def test_safetensors_notes_its_ties():
    safetensors.numpy.save_file({"left": W}, "noted.safetensors", {"right": "left", "format": "pt"})
    assert compare({"left": W, "right": W}, "noted.safetensors").details["counts"] == {"same": 2}
    assert compare({"left": W}, "noted.safetensors").status == "identical"
    assert compare({"left": W, "right": -W}, "noted.safetensors").status == "mismatch"


def test_sparse_and_quantized_tensors_are_compared_in_their_parts(saved):
    result = compare(saved / "special_1.pt", saved / "special_2.pt")
    assert faults(result) == {("changed", name) for name in ("coo.values", "csr.values", "quantized.scale")}
    assert result.details["counts"]["same"] == 7


def test_a_checkpoint_that_was_zipped_again_or_has_any_name(saved):
    with zipfile.ZipFile(saved / "plain.bin") as old, zipfile.ZipFile("weights", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    shutil.move(save(read(saved / "plain.bin"), "real.safetensors"), "misnamed.pt")
    assert compare("weights", "misnamed.pt").details["counts"] == {"same": 9}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_in_any_byte_and_memory_order(write):
    plain = {"w": W, "b": B.astype(ml_dtypes.bfloat16), "z": W.astype("c8"), "flag": np.array(True)}
    write("other.npz", **plain | {"w": np.asfortranarray(W.astype(">f4"))})
    assert compare(plain, "other.npz").details["counts"] == {"same": 4}


def test_strings_and_single_arrays():
    for name, words in (("a", ["é", "b"]), ("b", ["é", "b"]), ("c", ["é", "longer"])):
        np.save(name, np.array(words, "U9" if name == "b" else "U"))
    assert (compare("a.npy", "b.npy").status, faults(compare("a.npy", "c.npy"))) == (
        "identical",
        {("changed", "tensor")},
    )


def test_shards_by_their_index_or_folder(saved):
    model = transformer()
    index = write_shards(model, Path("sharded"))
    assert compare(index, model).details["counts"] == compare(model, "sharded").details["counts"] == {"same": 62}
    index.unlink()
    assert compare(model, "sharded").details["counts"] == {"same": 62}

    shards = [shutil.copy(path, ".") for path in saved.glob("pytorch_model-*")]
    index = {"weight_map": {name: Path(shard).name for shard in shards for name in read(shard)}}
    Path("pytorch_model.bin.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    assert compare("pytorch_model.bin.index.json", saved / "plain.bin").details["counts"] == {"same": 9}


def test_a_tensor_that_the_index_leaves_out_still_counts():
    index = write_shards(model := {"w": W, "b": B, "extra": -B, "more": -W}, Path("sharded"))
    listed = json.loads(index.read_text())
    del listed["weight_map"]["extra"], model["extra"]
    index.write_text(json.dumps(listed))
    assert faults(compare(model, index)) == {("added", "extra")}


def test_a_folder_says_which_of_its_files_was_read(saved):
    Path("model").mkdir()
    save({"w": W}, "model/model.safetensors")
    shutil.copy(saved / "namespace.pt", "model/training_args.bin")
    result = compare("model", {"w": W})
    assert result.status == "identical"
    assert "model.safetensors was read, and not training_args.bin" in findings(result, "folder")


@pytest.mark.parametrize(
    "saving",
    [{}, {"location": "data"}, {"all_tensors_to_one_file": False}],
    ids=["inline", "one data file", "a file each"],
)
def test_onnx_initializers(saving):
    saving = saving and saving | {"save_as_external_data": True, "size_threshold": 0}
    model = save_model(LINEAR, initializers={"w": W, "b": B}, **saving)
    assert kinds(compare({"fc.weight": W.T, "fc.bias": B}, model)) == {"renamed", "transposed"}
    assert faults(compare({"w": nudged(W), "b": B}, model)) == {("changed", "w")}


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "size_threshold": 0, "location": "data"}])
def test_onnx_types_of_four_bits(saving):
    packed = np.arange(-4, 5).astype(ml_dtypes.int4)
    model = save_model(LINEAR, initializers={"w": packed}, **saving)
    assert read(model)["w"].tolist() == packed.tolist()
    other = save_model(LINEAR, "other.onnx", initializers={"w": np.roll(packed, 1)})
    assert faults(compare(model, other)) == {("changed", "w")}


def test_onnx_subgraphs_and_constant_nodes():
    def branching(path, scale):
        text = f"""g (bool c, float[9] x) => (float[9] y) {{
            scale = Constant <value_float = {scale}> ()
            y = If (c) <
                then_branch = a () => (float[9] z) <float[9] inner = {{1,2,3,4,5,6,7,8,9}}> {{ z = Mul(inner, scale) }},
                else_branch = b () => (float[9] z) {{ z = Constant <value = float[9] {{9,8,7,6,5,4,3,2,1}}> () }}
            >
        }}"""
        return save_model(text, path)

    model, ramp = branching("a.onnx", 0.5), np.arange(1, 10, dtype="f4")
    result = compare({"up": ramp, "down": ramp[::-1]}, model)
    assert (result.status, result.details["graph_constants"]["candidate"]) == ("identical", ["scale"])
    assert faults(compare({"up": ramp}, model)) == {("added", "z")}
    assert faults(compare({"up": ramp, "down": ramp[::-1], "lost": np.float32(0.5)}, model)) == {("dropped", "lost")}
    assert faults(compare(model, branching("b.onnx", 0.25))) == {("changed", "scale")}


def test_onnx_initializers_that_an_exporter_merged():
    zeros = np.zeros(6, "f4")
    model = save_model(LINEAR.replace("t = ", "c = Identity(b) t = "), initializers={"w": W, "b": zeros})
    assert compare({"w": W, "b": zeros, "c": zeros}, model).details["counts"] == {"same": 3}
    assert faults(compare({"w": W, "b": zeros, "c": B}, model)) == {("changed", "c")}


def test_onnx_sparse_initializers():
    def sparse(path, place):
        model = onnx.load(save_model(LINEAR, path, initializers={"w": W}))
        parts = onnx.numpy_helper.from_array(B[:1], "b"), onnx.numpy_helper.from_array(np.array([place]))
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [6]))
        onnx.save(model, path)
        return path

    assert faults(compare(sparse("a.onnx", 1), sparse("b.onnx", 2))) == {("changed", "b.indices")}


def test_a_shape_among_onnx_initializers_is_listed_and_no_fault():
    tensors, shape = {"w": W, "b": np.ones(6, "f4")}, np.array([-1, 6])
    model = save_model(LINEAR, "shaped.onnx", initializers=tensors | {"shape": shape})
    for role, result in (("candidate", compare(tensors, model)), ("baseline", compare(model, tensors))):
        assert (result.status, result.details["graph_constants"][role]) == ("identical", ["shape"])
    assert compare(tensors | {"sizes": shape}, model).details["counts"] == {"same": 2, "renamed": 1}
    assert faults(compare(tensors | {"shape": shape + 1}, model)) == {("changed", "shape")}
    assert faults(compare(save_model(LINEAR, "plain.onnx", initializers=tensors), model)) == {("added", "shape")}
    floats = save_model(LINEAR, "floats.onnx", initializers=tensors | {"gain": shape.astype("f4")})
    assert faults(compare(tensors, floats)) == {("added", "gain")}
