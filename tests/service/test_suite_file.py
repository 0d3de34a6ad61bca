import shutil
from pathlib import Path

import pytest

from bitwatch import UserError, init_suite, run_suite
from bitwatch.flows.suite import load_suite

from support import BAD, CASES, GOOD, ROOT, cli, probe_table, write_suite

PROBE = '[[probe]]\nname = "encoder"\nfamily = "ort"\nmodel = "m.onnx"\nbaseline = "1.20.1"\n'
WHOLE = PROBE + 'candidates = ["latest"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROBE + 'candidate = ["latest"]', 'probe "encoder": unknown key "candidate". Did you mean "candidates"?'),
        (PROBE, 'the key "candidates" is missing'),
        (PROBE + 'candidates = "latest"', '"candidates" must be a list in [brackets], not text'),
        (PROBE + "candidates = []", "at least 1 item"),
        (PROBE + "candidates = [1.20]", '"candidates" item 1: write a side in quotes'),
        (PROBE + 'candidates = ["latest", "latest"]', '"latest" is listed twice'),
        (PROBE + 'candidates = ["newest"]', '"newest" is not a version'),
        (PROBE + 'candidates = ["1.14.1"]', "Use release 1.15"),
        (PROBE + 'candidates = ["latest,provder=cuda"]', 'Did you mean "provider"?'),
        (PROBE + 'candidates = ["latest,provider=cude"]', 'Did you mean "cuda"?'),
        (PROBE + 'candidates = ["latest,opt=max"]', "'off', 'basic', 'extended' or 'all'"),
        (PROBE + 'candidates = ["latest,opt=off,opt=all"]', "exactly one value"),
        (PROBE + 'candidates = ["provider=cuda"]', "needs a version"),
        (PROBE + 'candidates = [{version = "latest", sesion = {}}]', 'Did you mean "session"?'),
        (PROBE + 'candidates = [{version = "latest", session = {threads = 1}}]', 'unknown setting "threads"'),
        (WHOLE + 'seed = "1"', '"seed" must be a whole number, not text'),
        (WHOLE + "tolerance = {rtoll = 1}", 'unknown key "rtoll" in "tolerance". Did you mean "rtol"?'),
        (WHOLE + "tolerance = 0.1", 'write "exact", "default", or a table'),
        (WHOLE + "max_slowdown = nan", "finite number"),
        (WHOLE + "max_slowdown = 1.2\ntiming = false", "cannot be checked with timing off"),
        (WHOLE + "ranges = {x = [2, 1]}", "the lower first"),
        (
            WHOLE.replace('"ort"', '"onnx"'),
            'unknown family "onnx". The choices are: grid, ort, pte, replay, stages, weights.',
        ),
        (WHOLE.replace('family = "ort"', ""), '"family" is missing'),
        (WHOLE.replace("[[probe]]", "[probe]"), "double brackets"),
        (WHOLE.replace("[[probe]]", "[[probes]]"), 'Did you mean "probe"?'),
        (WHOLE.replace("m.onnx", "C:\\Users\\m.onnx"), "Write a Windows path"),
        (WHOLE + WHOLE, 'two probes are named "encoder"'),
        ('name = "x"', "has no probe"),
        *(
            (f'name = "bitwatch-{use}"\n{WHOLE}', "experiment with another use")
            for use in ("alerts", "files", "memory", "nights", "one-off")
        ),
        ('schedule = "nightly"\n' + WHOLE, "cron line"),
        ("name = nightly", "line 1"),
        ("x = " + "[" * 5000, "nests"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_place_and_remedy(text, message):
    Path("nightly.toml").write_text(text)
    with pytest.raises(UserError, match=r"^nightly\.toml") as caught:
        load_suite(Path("nightly.toml"))
    assert message in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("notify", ['"slack://secret"', '["nothing://secret"]', '["${UNSET}/secret"]'])
def test_a_bad_alert_url_stops_the_run_and_is_not_repeated(notify):
    Path("s.toml").write_text(f"[alerts]\nnotify = {notify}\n{WHOLE}")
    done = cli("run", "s.toml")
    assert done.returncode == 2
    assert "notify" in done.stderr
    assert "secret" not in done.stdout + done.stderr


def test_only_names_a_probe():
    with pytest.raises(UserError, match=r'no probe "pads"\. Did you mean "pad"'):
        run_suite(write_suite(probe_table()), only=["pads"])


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_saved_on_windows_in_a_folder_with_accents(encoding, monkeypatch):
    shutil.copytree(CASES / "pad_maxpool", "mes essais/modèles à moi")
    monkeypatch.setenv("BITWATCH_HOME", "dépôt 100% #1?")
    table = probe_table(
        "crème", [BAD], model="modèles à moi\\model.onnx", inputs="mode\u0300les a\u0300 moi/inputs.npz"
    )
    text = "[explain]\nseconds = 0\n" + table.replace("\\u00e8", "è")
    Path("mes essais/nuit d'été.toml").write_text(text, encoding, newline="\r\n")
    outcome = run_suite("mes essais/nuit d'été.toml")
    assert [(r.probe, r.status, r.comparisons[0].differing) for r in outcome.results] == [("crème", "mismatch", 20)]
    assert (outcome.warnings, outcome.alerts[0].suite) == ([], "nuit d'été")
    assert sorted(path.name for path in Path().iterdir()) == ["dépôt 100% #1?", "mes essais"]
    assert Path("dépôt 100% #1?/mlflow.db").exists()
    assert list(Path("dépôt 100% #1?").glob("artifacts/**/result.json"))


def test_jobs_are_listed_by_pool_without_hardware_or_files():
    sides = [GOOD, "latest,provider=cuda", "latest,provider=openvino", "latest,provider=tensorrt,name=trt"]
    suite = load_suite(write_suite(probe_table("a", sides, model="absent"), probe_table("b", sides, pool="jetson")))
    assert [(job.spec.name, job.pool, len(job.cells)) for job in suite.jobs()] == [
        ("a", "cpu", 2),
        ("a", "cuda", 2),
        ("b", "jetson", 4),
    ]


def test_init_writes_a_valid_suite_and_replaces_nothing():
    path = init_suite()
    assert len(load_suite(path).probes) == 1
    lines = path.read_text().splitlines()
    lines = [line.removeprefix("# ") if " = " in line or "[[probe]]" in line else line for line in lines]
    path.write_text("\n".join(lines))
    assert load_suite(path).probes[0].max_slowdown == 1.2
    assert [probe.family for probe in load_suite(path).probes] == ["ort", "pte", "weights", "replay", "grid", "stages"]
    with pytest.raises(UserError, match="exists"):
        init_suite()


# The seventh family has to be installed first, and has a test of its own.
EXAMPLES = sorted(path for path in (ROOT / "examples").rglob("*.toml") if path.parent.name != "numpy_family")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert load_suite(path).jobs()
