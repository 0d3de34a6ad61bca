"""Two nights of a real suite, in which a newer ONNX Runtime breaks one of two models, and a language model."""

import itertools
from importlib import resources
from pathlib import Path

from pydantic import BaseModel

from bitwatch.dashboards.report import write_report
from bitwatch.flows.one_off import compare_ort
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.prefect_server import prefect_server
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.location import download_from_hub
from bitwatch.probes.ort.records import OrtCause
from bitwatch.probes.result import Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.ui import runs_link

HUB_MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
# From 1.20.0 to 1.31.1 the optimiser folds a zero Pad into MaxPool, so the border no longer wins the maximum.
PACKAGED_FILES = {"model": "pad_maxpool.onnx", "inputs": "pad_maxpool.npz"}
BASELINE = "1.19.0"
CANDIDATE_BY_NIGHT = {"Monday": "1.19.2", "Tuesday": "1.31.1"}
NEW_TOKENS = 24


class Demo(BaseModel):
    nights: list[Outcome]
    notes: list[str]
    suite: Path
    report: Path
    ui: str
    language_model: Outcome | None = None
    """An int4 model on the second night's upgrade, with what each side wrote."""

    @property
    def showed_the_fault(self) -> bool:
        """Whether all else passed, and the second night alone opened one alert, with its nodes named."""
        checked = all(result.status is not Status.UNVERIFIED for night in self.nights for result in night.results)
        explained = any(OrtCause.read(result.cause).nodes for result in self.nights[-1].results)
        sound = self.language_model is None or self.language_model.exit_code == 0
        return checked and explained and sound and [len(night.alerts) for night in self.nights] == [0, 1]


def run_demo() -> Demo:
    """Run both nights through the Prefect flow, check a language model on the same upgrade, and draw the report."""
    store, notes = Store(), []
    # Each demo has a suite of its own, so that it starts with no history and removes none.
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    name = next(name for name in names if not store.has_experiment(name))
    suite = home_folder() / "demo" / f"{name}.toml"
    suite.parent.mkdir(parents=True, exist_ok=True)
    for file in PACKAGED_FILES.values():
        (suite.parent / file).write_bytes((resources.files("bitwatch.flows") / "data" / file).read_bytes())

    probes = {"pad-maxpool": PACKAGED_FILES}
    try:
        download_from_hub(HUB_MODEL, findings=[])
        probes = {"minilm": {"model": HUB_MODEL}, **probes}
    except UserError:
        notes.append("The model hub (huggingface.co) cannot be reached, so the demo runs only the packaged model.")
        progress(notes[-1])

    nights = []
    with prefect_server():
        from bitwatch.flows.prefect_flow import night_flow

        for label, candidate in CANDIDATE_BY_NIGHT.items():
            progress(f'{label}: the candidate "upgrade" is ONNX Runtime {candidate}')
            suite.write_text(_suite_text(name, probes, candidate))
            nights.append(night_flow(str(suite), [], label, True))
    progress("an int4 language model, on the same upgrade")
    language_model, ui = check_language_model(), runs_link(store)
    return Demo(nights=nights, notes=notes, suite=suite, report=write_report(), ui=ui, language_model=language_model)


def check_language_model() -> Outcome:
    """The model is a Llama of two layers that knows only made-up sentences, so it is small enough to be packaged."""
    folder = home_folder() / "demo" / "storyteller"
    folder.mkdir(parents=True, exist_ok=True)
    for file in (resources.files("bitwatch.flows") / "data" / folder.name).iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    upgrade, prompts = CANDIDATE_BY_NIGHT["Tuesday"], folder / "prompts.txt"
    return compare_ort(folder, BASELINE, [upgrade], inputs=prompts, generate=NEW_TOKENS, timing=False)


def _suite_text(name: str, probes: dict[str, dict[str, str]], candidate: str) -> str:
    # A healthy model's last bits move with the release too. That has an alert of its own, which is not this story.
    lines = [f'name = "{name}"', "", "[alerts]", 'ignore = ["now_close"]']
    for probe, files in probes.items():
        keys = {"name": probe, "family": "ort", **files, "baseline": BASELINE}
        lines += ["", "[[probe]]", *(f'{key} = "{value}"' for key, value in keys.items())]
        # With a name, the cell stays one series when its version changes.
        lines.append(f'candidates = ["{candidate},name=upgrade"]')
    return "\n".join(lines) + "\n"
