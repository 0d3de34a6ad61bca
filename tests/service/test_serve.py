"""`bitwatch serve`, from its first cron firing to its end."""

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

from support import BAD, COMMAND, GOOD, cli, needs_proc, probe_table, processes_with, wait_for, write_suite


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
