"""bitwatch tells you when a model's numbers or speed changed.

The names in `__all__` are the whole public API. Each is imported on first use, so that a program pays for MLflow or
Prefect only if it needs them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitwatch.dashboards.pages.compare import compare_runs
    from bitwatch.dashboards.report import write_report
    from bitwatch.dashboards.report_server import serve_report
    from bitwatch.flows.demo import run_demo
    from bitwatch.flows.deploy import deploy_suite
    from bitwatch.flows.doctor import diagnose
    from bitwatch.flows.one_off import (
        compare_ort,
        compare_pte,
        compare_stages,
        compare_weights,
        diff_files,
        replay_capture,
        sweep_grid,
    )
    from bitwatch.flows.outcome import Outcome
    from bitwatch.flows.runner import run_suite
    from bitwatch.flows.serve import serve_suite
    from bitwatch.flows.suite import init_suite
    from bitwatch.flows.worker import run_worker
    from bitwatch.probes.errors import Unavailable, UserError
    from bitwatch.probes.numerics.compare import compare_tensors
    from bitwatch.probes.numerics.tolerance import Tolerance
    from bitwatch.probes.pte.contents import read_pte
    from bitwatch.probes.replay.cuda.record import record
    from bitwatch.probes.replay.inspection import Simulation, simulate
    from bitwatch.probes.result import Comparison, Result, Status
    from bitwatch.tracking.alerts.decisions import accept_alerts, list_alerts, mute_alerts
    from bitwatch.tracking.slowdown.detector import Slowdown, find_slowdown
    from bitwatch.tracking.store.ui import open_ui

_MODULES = {
    "Comparison": "probes.result",
    "Outcome": "flows.outcome",
    "Result": "probes.result",
    "Simulation": "probes.replay.inspection",
    "Slowdown": "tracking.slowdown.detector",
    "Status": "probes.result",
    "Tolerance": "probes.numerics.tolerance",
    "Unavailable": "probes.errors",
    "UserError": "probes.errors",
    "accept_alerts": "tracking.alerts.decisions",
    "compare_ort": "flows.one_off",
    "compare_pte": "flows.one_off",
    "compare_runs": "dashboards.pages.compare",
    "compare_stages": "flows.one_off",
    "compare_tensors": "probes.numerics.compare",
    "compare_weights": "flows.one_off",
    "deploy_suite": "flows.deploy",
    "diagnose": "flows.doctor",
    "diff_files": "flows.one_off",
    "find_slowdown": "tracking.slowdown.detector",
    "init_suite": "flows.suite",
    "list_alerts": "tracking.alerts.decisions",
    "mute_alerts": "tracking.alerts.decisions",
    "open_ui": "tracking.store.ui",
    "read_pte": "probes.pte.contents",
    "record": "probes.replay.cuda.record",
    "replay_capture": "flows.one_off",
    "run_demo": "flows.demo",
    "run_suite": "flows.runner",
    "run_worker": "flows.worker",
    "serve_report": "dashboards.report_server",
    "serve_suite": "flows.serve",
    "simulate": "probes.replay.inspection",
    "sweep_grid": "flows.one_off",
    "write_report": "dashboards.report",
}

__all__ = [
    "Comparison",
    "Outcome",
    "Result",
    "Simulation",
    "Slowdown",
    "Status",
    "Tolerance",
    "Unavailable",
    "UserError",
    "accept_alerts",
    "compare_ort",
    "compare_pte",
    "compare_runs",
    "compare_stages",
    "compare_tensors",
    "compare_weights",
    "deploy_suite",
    "diagnose",
    "diff_files",
    "find_slowdown",
    "init_suite",
    "list_alerts",
    "mute_alerts",
    "open_ui",
    "read_pte",
    "record",
    "replay_capture",
    "run_demo",
    "run_suite",
    "run_worker",
    "serve_report",
    "serve_suite",
    "simulate",
    "sweep_grid",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bitwatch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bitwatch.{_MODULES[name]}"), name)
