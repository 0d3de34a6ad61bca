"""A family that someone wrote against the first release gets all that it got then. These tests pass there too."""

import json
import sys
from pathlib import Path

import mlflow
import pytest

from bitwatch import UserError, compare_runs, diagnose, run_suite, write_report

from support import write_suite

GOOD = "def double(values): return [2 * v for v in values]\ndef negate(values): return [-v for v in values]\n"
WRONG = "import os\ndef double(values): return [v * v for v in values]\ndef negate(values): os.abort()\n"
SLOW = "import time\ndef double(values): time.sleep(0.005); return [2 * v for v in values]\n"


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """The folder holds the package and its entry point, as site-packages would."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("outside_family"))
    Path("code").mkdir()
    Path("code/old.py").write_text(GOOD)
    Path("values.json").write_text("[1, 2, 7]")


def suite(code, notify=(), **keys):
    Path("code/new.py").write_text(code)
    table = {"name": "mine", "family": "scripts", "baseline": "old.py", "candidate": "new.py", "send": "code"}
    table |= {"functions": ["double", "negate"], "values": "values.json", "dtype": "Float32", "timing": False} | keys
    text = "[[probe]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
    return write_suite(text, notify=notify, explain="")


@pytest.mark.slow
def test_it_runs_through_a_suite_mlflow_an_alert_and_the_report(home, receiver):
    def night(label, code):
        return run_suite(suite(code, [receiver.url()]), night=label)

    good, bad, again = night("one", GOOD), night("two", WRONG), night("three", WRONG)
    front = write_report().read_text()
    assert "mismatch in mine / double" in front and "worst for the value 7" in front
    mended = night("four", GOOD)
    assert [each.exit_code for each in (good, bad, again, mended)] == [0, 1, 1, 0]
    assert [each.warnings for each in (good, bad, again, mended)] == [[]] * 4
    assert [result.status for result in good.results + bad.results] == ["identical", "identical", "mismatch", "crash"]
    wrong, crashed = bad.results
    assert wrong.details == {"function": "double", "given": {"values": [1, 2, 7]}}
    assert wrong.cause == {"summary": ["It is worst for the value 7."], "key": "double", "worst": {"value": 7}}
    assert crashed.details["failure"]["signal"] == "SIGABRT"
    assert [summary.message for summary in bad.summaries] == ["2 of 2 functions fail."]

    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    run = client.get_run(wrong.run_id)
    assert (run.data.tags["bitwatch.status"], run.data.metrics["values"]) == ("mismatch", 3)
    stored = json.loads(Path(client.download_artifacts(wrong.run_id, "result.json", ".")).read_text())
    assert (stored["details"], stored["cause"]) == (wrong.details, wrong.cause)

    assert [sorted((alert.event, alert.kind) for alert in each.alerts) for each in (good, bad, again, mended)] == [
        [],
        [("opened", "crash"), ("opened", "mismatch")],
        [],
        [("resolved", "crash"), ("resolved", "mismatch")],
    ]
    opened, _ = receiver.messages
    assert "Opened: mismatch in mine / double" in opened["message"] and "worst for the value 7" in opened["message"]

    assert len(list(write_report().parent.glob("series/*.html"))) == 2
    assert [pair.is_news for pair in compare_runs("one", "two").pairs] == [True, True]


@pytest.mark.slow
def test_it_is_timed():
    outcome = run_suite(suite(SLOW, functions="double", timing=True, max_slowdown=2, python=sys.executable))
    [result] = outcome.results
    assert (result.status, result.too_slow, result.slower, outcome.exit_code) == ("identical", True, True, 1)
    assert (result.details["timing"]["verdict"], result.details["function"]) == ("slower", "double")
    assert result.timings["latency_ms"] >= 5 and len(result.details["timing"]["pairs"]) == 5
    assert [alert.kind for alert in outcome.alerts] == ["slowdown"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"values": "absent.json"}, "absent.json does not exist"),
        ({"values": "none.json"}, "no values tonight"),
        ({"functions": "halve"}, "it defines no halve"),
    ],
)
def test_what_it_cannot_check_is_unverified(keys, reason):
    Path("none.json").write_text("[]")
    outcome = run_suite(suite(GOOD, **keys))
    assert outcome.exit_code == 3
    assert all(result.status == "unverified" and reason in result.reason for result in outcome.results)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"candidate": "new.txt"}, "new.txt is no Python file"),
        ({"dtype": "float33"}, 'Did you mean "float32"'),
        ({"max_slowdown": 2}, "cannot be checked with timing off"),
        ({"python": "python3", "requirements": ["numpy"]}, "Keep one of them"),
        ({"function": "double"}, 'Did you mean "functions"'),
    ],
)
def test_its_keys_are_checked(keys, message):
    with pytest.raises(UserError, match=message):
        run_suite(suite(GOOD, **keys))


@pytest.mark.slow
def test_doctor_asks_it():
    [check] = [check for check in diagnose(suite(GOOD, values="absent.json")) if "needs its values" in check.message]
    assert not check.ok
