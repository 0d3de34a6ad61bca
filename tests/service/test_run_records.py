"""What comes back from the store as fields of a run."""

import json

from bitwatch.probes.family import family_named
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.history import read_history
from bitwatch.tracking.store.runs import read_result, series_records

from page_support import cell, stored_night


def test_a_cells_parts_are_stored_or_else_asked_of_its_family(monkeypatch, tmp_path):
    def parts(_, name, facts):
        return {"name": name, "seed": facts["seed"]}

    monkeypatch.setattr(type(family_named("ort")), "parts_of_stored", parts)
    results = [
        cell("a", cell_parts={"kernel": "k / 1", "no/../key": "x"}, speed_unverified=True),
        cell("b", facts={"seed": "7"}),
        cell("c", family="removed"),
    ]
    assert stored_night("n", results).warnings == []
    records = series_records(store := Store())
    assert [(each.cell_parts, each.speed_unverified) for each in records] == [
        ({"kernel": "k / 1"}, True),
        ({"name": "b", "seed": "7"}, False),
        ({}, False),
    ]
    assert read_result(store, records[1].run_id).cell_parts == records[1].cell_parts

    cache = tmp_path / "history.json"
    assert read_history(store, cache) == records == read_history(store, cache)
    earlier = json.loads(cache.read_text())
    for row in earlier["records"]:
        del row["cell_parts"], row["speed_unverified"]
    cache.write_text(json.dumps(earlier))
    assert read_history(store, cache) == records


def test_any_familys_cause_can_be_searched_by_its_plain_fields():
    cause = {"summary": ["Here."], "key": "k", "layers": ["a", "b"], "line": 7, "rows": [{"x": 1}], "none": None}
    [result] = stored_night("n", [cell(status="mismatch", family="removed", cause=cause | {"odd/../": "x"})]).results
    tags = Store().client.get_run(result.run_id).data.tags
    assert {key: value for key, value in tags.items() if key.startswith("bitwatch.cause")} == {
        "bitwatch.cause": "Here.",
        "bitwatch.cause.layers": "a, b",
        "bitwatch.cause.line": "7",
    }
