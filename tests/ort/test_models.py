"""Where a model comes from, and the verdict across its parts."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from bitwatch import UserError, compare_ort
from bitwatch.probes.ort.family import local_files
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.tracking.store.client import Store

from support import BAD, CASES, GOOD, PARTS, RECENT, cli, findings, one_cell, save_model

PAD = CASES / "pad_maxpool" / "model.onnx"


@pytest.fixture
def parts():
    return Path(shutil.copytree(PARTS, "mes modèles"))


def zero_weights(folder, part):
    data = folder / f"{part}.onnx.data"
    data.write_bytes(bytes(data.stat().st_size))


def against(folder, baseline=RECENT):
    return compare_ort(PARTS, baseline, [f"{RECENT},model={folder},name=new"], timing=False)


@pytest.mark.slow
def test_a_model_that_is_cut_anywhere_is_refused():
    whole = PAD.read_bytes()
    for length in range(len(whole)):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"cut\.onnx is (empty|cut short)"):
            one_cell("cut.onnx")


def test_what_is_no_model():
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("page.onnx").write_text("<!doctype html><title>Sign in</title>")
    Path("folder").mkdir()
    for name, cause in {
        "absent.onnx": "no such file",
        "lfs.onnx": "git lfs pull",
        "page.onnx": "not an ONNX model",
        "folder": "no manifest.json",
        "hf://owner": "hf://OWNER/REPO/PATH",
        "s3://bucket/model.onnx": "cannot be read",
        "${NOT_SET}/model.onnx": "NOT_SET is not set",
    }.items():
        with pytest.raises(UserError, match=cause):
            one_cell(name)


@pytest.mark.slow
def test_a_folder_as_an_exporter_leaves_it(parts):
    (parts / "manifest.json").unlink()
    (parts / "llm_decoder.onnx").unlink()
    (parts / "._audio_heads.onnx").write_text("as macOS leaves beside a copy")
    assert (one_cell(parts).cell, one_cell(parts).status) == (RECENT, "identical")
    shutil.copy(PAD, parts / "encoder_model.onnx")
    results = compare_ort(parts, GOOD, [BAD], timing=False).results
    assert {result.cell: result.status.agrees for result in results} == {
        f"audio_heads/{BAD}": True,
        f"encoder_model/{BAD}": False,
    }
    spec = OrtSpec(name="a", family="ort", model=str(parts), baseline=GOOD, candidates=[BAD])
    sent = {file.name for file in local_files(spec, Path.cwd())[str(parts)]}
    assert sent == {"audio_heads.onnx", "audio_heads.onnx.data", "encoder_model.onnx"}


def test_a_renamed_output_is_a_mismatch_that_says_so():
    for name in ("hidden", "layer_norm_8"):
        save_model(f"g (float[4] x) => (float[4] {name}) {{ {name} = Neg(x) }}", f"{name}.onnx")
    result = one_cell("hidden.onnx", candidate=f"{RECENT},model=layer_norm_8.onnx")
    assert result.status == "mismatch" and "only the candidate has layer_norm_8" in findings(result, "outputs")


@pytest.mark.slow
def test_a_mismatch_of_a_quantised_model_gives_the_cosine_to_allow():
    head = "g (float[64] x) => (float[64] y)"
    save_model(f"{head} {{ y = Identity(x) }}", "float.onnx")
    for name, step in (("fine", 0.05), ("coarse", 0.1)):
        body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
        save_model(f"{head} <float s = {{{step}}}, int8 z = {{0}}> {{ {body} }}", f"{name}.onnx")
    result = one_cell("float.onnx", candidate=f"{RECENT},model=fine.onnx")
    assert result.status == "mismatch" and "Only the candidate's model" in findings(result, "quantised")
    assert f"{min(each.cosine for each in result.comparisons):.6f}" in findings(result, "quantised")
    assert "It is not rounding" in one_cell("fine.onnx", candidate=f"{RECENT},model=coarse.onnx").reason
    allowed = one_cell("float.onnx", candidate=f"{RECENT},model=fine.onnx", tolerance={"min_cosine": 0.999})
    assert (allowed.status, findings(allowed, "quantised")) == ("close", "")


@pytest.mark.slow
def test_external_data_is_checked_and_hashed(parts):
    model, data = parts / "audio_heads.onnx", parts / "audio_heads.onnx.data"
    before = one_cell(model).facts["model_sha256"]
    zero_weights(parts, "audio_heads")
    assert one_cell(model).facts["model_sha256"] != before
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(UserError, match="cut short, at 102,399 of 102,400 bytes"):
        one_cell(model)
    data.unlink()
    with pytest.raises(UserError, match=r"audio_heads\.onnx\.data: no such file"):
        one_cell(model)


def test_external_data_outside_the_folder_is_refused():
    model = onnx.load(PARTS / "audio_heads.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../elsewhere"
    Path("model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match="inside the model's folder"):
        one_cell("model.onnx")


@pytest.mark.slow
def test_a_folder_on_the_hub_whose_cache_is_made_of_links(receiver):
    repo = Path("hub/models--team--speech")
    snapshot = repo / "snapshots" / ("a" * 40) / "int4"
    for folder in (snapshot, repo / "blobs", repo / "refs"):
        folder.mkdir(parents=True)
    (repo / "refs" / "v2").write_text("a" * 40)
    for number, file in enumerate(PARTS.iterdir()):
        (snapshot / file.name).symlink_to(Path(shutil.copy(file, repo / "blobs" / str(number))).absolute())
    arguments = "--baseline", RECENT, "--candidate", RECENT, "--no-timing"
    done = cli("ort", "hf://team/speech@v2/int4", *arguments, HF_HUB_CACHE="hub", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "audio_heads, llm_decoder agree" in done.stdout
    assert "may be an old cached copy" in done.stdout
    assert "on CPUExecutionProvider; profiled time by op: MatMulNBits" in done.stdout
    refusing = f"http://127.0.0.1:{receiver.server_port}"
    done = cli(
        "ort", "hf://team/speech@v2/int4", *arguments, HF_HUB_CACHE="hub", HF_ENDPOINT=refusing, HF_HUB_OFFLINE="0"
    )
    assert done.returncode == 2
    assert "HF_TOKEN" in done.stderr
    done = cli("ort", "hf://team/other/model.onnx", *arguments, HF_HUB_CACHE="hub", HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert "cannot be fetched" in done.stderr
    assert done.stderr.count("fetching") == 1


@pytest.mark.slow
def test_an_mlflow_artifact():
    store = Store()
    run = store.client.create_run(store.experiment("exports")).info.run_id
    store.client.log_artifacts(run, str(PARTS), "speech")
    assert one_cell(f"runs:/{run}/speech/llm_decoder.onnx").status == "identical"
    assert len(compare_ort(f"runs:/{run}/speech", RECENT, [RECENT], timing=False).results) == 2
    with pytest.raises(UserError, match="cannot be fetched"):
        one_cell(f"runs:/{run}/absent.onnx")


@pytest.mark.slow
def test_a_registered_mlflow_model():
    folder = Path("logged")
    folder.mkdir()
    shutil.copy(PAD, folder)
    (folder / "MLmodel").write_text("flavors:\n  onnx:\n    data: model.onnx\n")
    store = Store()
    run = store.client.create_run(store.experiment("exports")).info
    store.client.log_artifacts(run.run_id, str(folder), "model")
    store.client.create_registered_model("pad")
    store.client.create_model_version("pad", f"{run.artifact_uri}/model", run.run_id)
    assert one_cell("models:/pad/1").status == "identical"


@pytest.mark.slow
def test_a_zero_decoder_beside_a_right_head_blames_attention(parts):
    zero_weights(parts, "llm_decoder")
    outcome = against(parts)
    assert [(r.cell, r.status) for r in outcome.results] == [
        ("audio_heads/new", "identical"),
        ("llm_decoder/new", "mismatch"),
    ]
    [summary] = outcome.summaries
    assert summary.details["suspects"] == ["GroupQueryAttention"]
    for phrase in ("llm_decoder is all zeros", "CPU provider", "an export without GroupQueryAttention", "fp16 build"):
        assert phrase in summary.message
    assert findings(outcome.results[1], "parts_verdict") == summary.message


@pytest.mark.slow
def test_two_failing_parts_blame_the_op_they_share(parts):
    zero_weights(parts, "llm_decoder"), zero_weights(parts, "audio_heads")
    assert against(parts).summaries[0].details["suspects"] == ["MatMulNBits"]


@pytest.mark.slow
def test_a_part_that_was_not_checked_clears_no_op(parts):
    zero_weights(parts, "llm_decoder")
    (parts / "audio_heads.onnx").unlink()
    Path("suite.toml").write_text(
        f'[[probe]]\nname = "p"\nfamily = "ort"\nmodel = "{PARTS}"\nbaseline = "{RECENT}"\ntiming = false\n'
        f'candidates = ["{RECENT},model={parts}"]\n'
    )
    document = json.loads(cli("run", "suite.toml", "--json").stdout)
    assert [result["status"] for result in document["results"]] == ["unverified", "mismatch"]
    assert document["summaries"][0]["details"]["suspects"] == ["GroupQueryAttention", "MatMulNBits"]


@pytest.mark.slow
def test_a_decoder_that_is_zero_on_both_sides_is_still_suspected(parts):
    zero_weights(parts, "llm_decoder")
    [summary] = compare_ort(parts, RECENT, [RECENT], timing=False).summaries
    assert "all zeros on both sides" in summary.message
    assert summary.details["suspects"] == ["GroupQueryAttention"]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows(parts, encoding):
    manifest = json.loads((parts / "manifest.json").read_text()) | {"producer": {"name": "é"}}
    manifest["sub_models"]["audio_heads"]["filename"] = ".\\audio_heads.onnx"
    (parts / "manifest.json").write_text(json.dumps(manifest, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert [result.status for result in against(parts).results] == ["identical"] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON"),
        ('{"sub_models": {}}', "lists no parts"),
        ('{"sub_models": {"a": {}}}', '"filename" is missing'),
        ('{"sub_models": {"a": {"filename": "x"}, "a": {"filename": "y"}}}', "twice"),
        ('{"sub_models": {"a": {"filename": "x", "head_dim": NaN}}}', "whole number"),
    ],
    ids=range(6),
)
def test_a_bad_manifest(parts, text, cause):
    (parts / "manifest.json").write_text(text)
    with pytest.raises(UserError, match=f"manifest.json.*{cause}"):
        one_cell(parts)


def test_suffixes_in_capitals_are_read_and_two_files_for_one_part_are_refused():
    for folder in ("model", "inputs"):
        Path(folder).mkdir()
    for part, suffixes in (("a", ("onnx", "npz")), ("b", ("ONNX", "NPZ"))):
        save_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
        Path("model.onnx").rename(f"model/{part}.{suffixes[0]}")
        with Path(f"inputs/{part}.{suffixes[1]}").open("wb") as file:
            np.savez(file, x=np.float32([-1, -2]))
    results = compare_ort("model", GOOD, [GOOD], inputs="inputs", timing=False).results
    assert [(each.facts["part"], each.comparisons[0].baseline_all_zero) for each in results] == [
        ("a", True),
        ("b", True),
    ]
    np.save("inputs/a.npy", np.float32([1, 2]))
    with pytest.raises(UserError, match='both named after the part "a"'):
        compare_ort("model", GOOD, [GOOD], inputs="inputs", timing=False)
