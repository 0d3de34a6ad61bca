"""A result with cases and texts, for the tests of how they are stored and shown."""

from bitwatch.probes.result import CaseRow, Dataset, Details, TextPair

from page_support import HOSTILE, cell

TEXTS = [
    TextPair(prompt="Unchanged", baseline=" so", candidate=" so", kl_mean=0.9, top1_agreement=1),
    TextPair(prompt="A tie", baseline=" a cat", candidate=" a dog", parts_at=1, near_tie=True, kl_mean=0.5),
    TextPair(prompt="Slight", baseline=" one", candidate=" two", parts_at=0, kl_mean=0.01),
    TextPair(
        prompt=HOSTILE,
        case="line 4",
        baseline=" is Paris.\nIt",
        candidate=f" is {HOSTILE}\x1b[2J",
        parts_at=1,
        kl_mean=0.2,
    ),
]
WORST_FIRST = [HOSTILE, "Slight", "A tie", "Unchanged"]


def evaluated(**fields):
    cases = [
        CaseRow(name="line 4", text=HOSTILE, status="mismatch", reason="Far.", output="logits", max_abs_error=2.5),
        CaseRow(name="line 2", text="A tie", status="close", reason="Near."),
        CaseRow(name="line 1", text="Unchanged", status="identical", reason="The same."),
    ]
    dataset = Dataset(sources=["data/prompts.txt"], sha256="0123abcd" * 8, cases=4, inputs={"input_ids": "int64"})
    measures = {"cases": 4, "cases_failed": 1, "texts_changed": 3, "kl_mean": 0.0031, "top1_agreement": 0.99996}
    details = Details(dataset=dataset, cases=cases, texts=TEXTS)
    return cell(**{"status": "mismatch", "details": details, "measures": measures} | fields)
