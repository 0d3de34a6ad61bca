"""`bitwatch serve`, from its first cron firing to its end."""

import contextlib
import os
import subprocess
import uuid
from pathlib import Path

import pytest
import requests

from bitwatch import run_suite
from bitwatch.probes.runtimes.server import free_port
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.runs import series_records

from support import (
    BAD,
    COMMAND,
    ENDLESS,
    GOOD,
    cli,
    needs_proc,
    probe_table,
    processes_with,
    save_model,
    wait_for,
    write_suite,
)


@pytest.mark.slow
@needs_proc
@pytest.mark.usefixtures("quick_servers")
def test_a_cron_line_fires_into_the_store_that_run_uses_and_sigterm_stops_everything(home, receiver):
    def suite(version, cron):
        probes = (
            probe_table(candidates=[f"{version},name=next"]),
            probe_table("gpu", [f"{GOOD},provider=NoExecutionProvider"]),
        )
        return write_suite(
            *probes, notify=[receiver.url("t0ken")], top=f'schedule = "{cron}"\ntimezone = "Asia/Kathmandu"'
        )

    run_suite(path := suite(GOOD, "0 2 29 2 *"), night="by hand")
    mark, ports = uuid.uuid4().hex, [free_port(), free_port()]
    command = [*COMMAND, "serve", path, f"--mlflow-port={ports[0]}", f"--prefect-port={ports[1]}"]
    with (
        Path("log").open("w") as log,
        subprocess.Popen(command, env=os.environ | {"MARK": mark}, stdout=log, stderr=log) as serve,
    ):
        try:
            wait_for(lambda: "Serving nightly" in Path("log").read_text() or serve.poll())
            suite(BAD, "* * * * *")
            assert "being served already" in cli("serve", path).stderr
            for url in (f"http://127.0.0.1:{ports[0]}/", f"http://127.0.0.1:{ports[1]}/"):
                assert requests.get(url).ok
            [message] = wait_for(lambda: receiver.messages)
            assert f"(night by hand): candidate_version: {GOOD} -> {BAD}" in message["message"]
            page = home / "report" / "index.html"
            wait_for(lambda: "mismatch in pad / next" in page.read_text())
            assert f"127.0.0.1:{ports[0]}/#/experiments" in page.read_text()
        finally:
            serve.terminate()
    assert serve.returncode == 0, Path("log").read_text()
    wait_for(lambda: not processes_with(f"MARK={mark}"), 10)
    assert [free_port(port) for port in ports] == ports
    assert run_suite(path).warnings == []
    assert len({record.night for record in series_records(Store())}) >= 3
    assert not [message for message in receiver.messages[1:] if "mismatch" in message["message"]]
    assert not [file for file in [*home.rglob("*"), Path("log")] if file.is_file() and b"t0ken" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_servers")
def test_after_a_kill_a_stored_mismatch_alerts_at_once_and_a_password_guards_both_servers(receiver):
    @contextlib.contextmanager
    def served(*options, **variables):
        command = [*COMMAND, "serve", suite, f"--mlflow-port={ports[0]}", f"--prefect-port={ports[1]}", *options]
        with (
            Path("log").open("w") as log,
            subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log) as serve,
        ):
            try:
                wait_for(lambda: "Serving nightly" in Path("log").read_text() or serve.poll())
                assert serve.poll() is None, Path("log").read_text()
                yield serve
            finally:
                serve.terminate()

    # Its second cell never ends.
    save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    save_model("g (float[2] x) => (float[2] y) { y = Exp(x) }", "exp.onnx")
    sides = [f"{GOOD},model=exp.onnx,name=wrong", f"{GOOD},model={save_model(ENDLESS, 'endless.onnx')}"]
    suite = write_suite(
        probe_table(candidates=sides, model="model.onnx", inputs=None),
        notify=[receiver.url()],
        top='schedule = "0 2 29 2 *"',
    )
    ports, login = [free_port(), free_port()], ("a user", "twelve % letters")
    with served("--now", BITWATCH_SERVE_AUTH=":".join(login)) as serve:
        for url in ("{0}/api/2.0/mlflow/experiments/get?experiment_id=0", "{1}/api/admin/version"):
            url = "http://127.0.0.1:" + url.format(*ports)
            assert [requests.get(url, auth=each).status_code for each in (None, ("a user", "x"), login)] == [
                401,
                401,
                200,
            ]
        wait_for(lambda: series_records(Store()), pause=1)
        serve.kill()
    assert receiver.messages == []
    with served():
        [message] = wait_for(lambda: receiver.messages, 200)
    assert "mismatch in pad / wrong" in message["message"]


@pytest.mark.parametrize(("login", "message"), [("", "BITWATCH_SERVE_AUTH"), ("admin:", "USER:PASSWORD")])
def test_off_loopback_a_password_is_demanded_before_any_server_starts(login, message, home):
    suite = write_suite(probe_table(), top='schedule = "0 2 * * *"')
    done = cli("serve", suite, "--host", "0.0.0.0", BITWATCH_SERVE_AUTH=login)
    assert (done.returncode, message in done.stderr, home.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ("", "has no schedule"),
        ('schedule = "61 2 * * *"', "write a cron line"),
        ('schedule = "0 2 30 2 *"', "write a cron line"),
        ('schedule = "0 2 * * *"\ntimezone = "Europe/Olso"', 'Did you mean "Europe/Oslo"'),
    ],
)
def test_a_bad_schedule_is_refused_before_any_server_starts(top, message, home):
    done = cli("serve", write_suite(probe_table(), top=top))
    assert (done.returncode, message in done.stderr, home.exists()) == (2, True, False)


@pytest.mark.parametrize("command", [["worker"], ["deploy", "suite.toml"]])
def test_a_fleet_needs_its_servers_named(command):
    write_suite(probe_table())
    done = cli(*command)
    assert (done.returncode, "PREFECT_API_URL and MLFLOW_TRACKING_URI" in done.stderr) == (2, True)
