"""What cannot be read is refused with its cause, and damage is never a pass."""

import json
import pickle
import random
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from weights.checkpoints import compare, save, transformer, weights, write_shards

from bitwatch.probes.errors import UserError

from support import cli, save_model, strict_json

MODEL = {"w": weights(4, 6, seed=0), "b": weights(6, seed=1)}
GRAPH = "g (float[1, 4] x) => (float[1, 6] y) { t = MatMul(x, w) y = Add(t, b) }"
KINDS = ["safetensors", "npz", "compressed npz", "onnx", "plain.bin", "plain_legacy.bin"]


def refusal(path, **settings):
    with pytest.raises(UserError) as caught:
        compare(path, path, **settings)
    return str(caught.value)


@pytest.fixture
def healthy(request, saved):
    if request.param.endswith("npz"):
        (np.savez if request.param == "npz" else np.savez_compressed)("good.npz", **MODEL)
        return Path("good.npz")
    if request.param == "onnx":
        model = onnx.load(path := save_model(GRAPH, initializers=MODEL))
        del model.opset_import[1:]  # cut before a second opset, it would be a whole model with every tensor
        onnx.save(model, path)
        return path
    return Path(save(MODEL, "good.safetensors")) if request.param == "safetensors" else saved / request.param


@pytest.mark.parametrize("healthy", KINDS, indirect=True)
def test_a_file_that_is_cut_anywhere_is_refused(healthy):
    data = healthy.read_bytes()
    for length in {0, 1, 2, 8, 9, len(data) - 1, *random.Random(0).sample(range(len(data)), 60)}:
        Path("cut").write_bytes(data[:length])
        assert "/cut " in refusal("cut"), length


@pytest.mark.parametrize("healthy", KINDS, indirect=True)
def test_a_flipped_bit_is_refused_or_judged_in_little_memory(healthy):
    data, generator, outcomes = healthy.read_bytes(), random.Random(1), set()
    compare(healthy, healthy)
    tracemalloc.start()
    try:
        for _ in range(60):
            damaged = bytearray(data)
            damaged[generator.randrange(len(data))] ^= generator.choice((1, 16, 64, 128, 255))
            Path("flipped").write_bytes(damaged)
            try:
                outcomes.add(compare(healthy, "flipped").status)
            except UserError as error:
                assert "/flipped " in str(error)
                outcomes.add("refused")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert "refused" in outcomes


@pytest.mark.parametrize("healthy", KINDS[:2] + KINDS[3:], indirect=True)
def test_damage_to_the_values_is_a_mismatch_or_where_there_is_a_checksum_an_error(healthy, saved):
    data = bytearray(healthy.read_bytes())
    weight = np.load(saved / "plain.bin.npz")["3.weight float32 [2, 4]"] if "plain" in healthy.name else MODEL["w"]
    data[data.index(weight.tobytes())] ^= 1
    Path("flipped").write_bytes(data)
    if zipfile.is_zipfile(healthy):
        with pytest.raises(UserError, match="fails its checksum"):
            compare(healthy, "flipped")
        assert "fails its checksum" in refusal("flipped")
    else:
        assert compare(healthy, "flipped").details["counts"]["changed"] == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("trap.pt", "needs the code posix.mkdir"),
        ("trap_legacy.pt", "needs the code posix.mkdir"),
        ("module.pt", "needs the code torch.nn.modules.container.Sequential"),
        ("namespace.pt", "needs the code argparse.Namespace"),
        ("script.pt", "needs the code __torch__."),
        ("meta.pt", "meta device"),
        ("expanded.pt", "expands a small storage"),
        ("loop.pt", "nested over 32 deep"),
        ("fan.pt", "over 1,000,000 entries"),
    ],
)
def test_checkpoints_that_are_refused(name, words, saved):
    assert words in refusal(saved / name)
    assert not (saved / "code was run").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"GGUF\3\0\0\0", "a GGUF file"),
        (b"plain words", "not a checkpoint"),
        (b'{"hidden_size": 8}', "no index of shards"),
        (b'{"weight_map": {"w": "../other.safetensors"}}', "outside its own folder"),
        (b'{"weight_map": {"w": "model.safetensors"}}', "where a shard should be"),
        (b'{"a":' * 100_000, "not JSON"),
        ((1 << 31).to_bytes(8, "little") + b"{}", "cut short or not a safetensors file"),
        (pickle.dumps({"w": [1.0]}), "not one that torch.save wrote"),
        (pickle.dumps({"w": np.ones(2)}, 2), "needs the code numpy"),
        (b"\x80\4\x8e" + (1 << 40).to_bytes(8, "little"), "cut short"),
        (b"\x80\2Nr\xff\xff\xff\x7f.", "not one that torch.save wrote"),
        (b"\x80\2})" + b"\x85" * 200_000 + b"Ns.", "not one that torch.save wrote"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_the_wrong_kind(content, words):
    Path("model.safetensors").write_bytes(content)
    assert words in refusal("model.safetensors")


def test_an_archive_of_objects_or_other_files():
    np.savez("objects.npz", w=np.array([{}]))
    assert "pickled Python objects" in refusal("objects.npz")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    assert '"notes.txt" is not a .npy array' in refusal("other.zip")


def test_shards_that_are_missing_repeated_or_short_of_a_tensor():
    index = write_shards(transformer(1), Path("sharded"))
    first, second = sorted(Path("sharded").glob("*.safetensors"))
    listed = json.loads(index.read_text())
    index.write_text(json.dumps({"weight_map": listed["weight_map"] | {"lost": first.name}}))
    assert "in none of its shards: lost" in refusal(index)
    shutil.copy(first, second)
    assert "in another shard too" in refusal(index)
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{second} is a Git LFS pointer" in refusal(index)
    second.unlink()
    assert f"{second}: no such file" in refusal(index)
    index.unlink()
    assert "has 1 of 2 shards" in refusal("sharded")


def test_a_folder_must_have_one_checkpoint():
    Path("folder").mkdir()
    assert "holds no file that ends in .safetensors" in refusal("folder")
    for name in ("a", "b"):
        save(MODEL, f"folder/{name}.safetensors")
    assert "several checkpoints: a.safetensors, b.safetensors" in refusal("folder")


def test_external_data_that_is_cut_or_missing():
    model = save_model(GRAPH, initializers=MODEL, save_as_external_data=True, size_threshold=0, location="data")
    Path("data").write_bytes(Path("data").read_bytes()[:-1])
    assert 'external data data is cut short, before the end of "b"' in refusal(model)
    Path("data").unlink()
    assert "data: no such file" in refusal(model)


def test_settings_that_cannot_be_read():
    path = save(MODEL, "good.safetensors")
    assert "64 hexadecimal digits" in refusal(path, baseline_sha256="abc")
    assert "the same number of *" in refusal(path, rename={"a.*": "b"})
    assert 'Did you mean "ignore"?' in refusal(path, ignored=["a"])


def test_the_command_exits_2(saved):
    done = cli("weights", saved / "plain.bin", saved / "trap.pt", "--json")
    assert (done.returncode, strict_json(done.stdout)["exit_code"]) == (2, 2)
    assert "trap.pt is refused" in done.stderr
