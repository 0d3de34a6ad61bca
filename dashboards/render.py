"""Pages as HTML."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import jinja2
from pydantic_core import to_json

from bitwatch.dashboards.blocks import Chart, Charts, Link, Page
from bitwatch.dashboards.theme import STYLES
from bitwatch.tracking.store.ui import ui_address

PLOTLY = "plotly.min.js"


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bitwatch.dashboards"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_function"] = lambda value, **_: to_json(value, inf_nan_mode="null").decode()
    templates.filters |= {"kind": lambda block: type(block).__name__, "as_dict": asdict}
    return templates.get_template("page.html")


def plotly_source() -> str:
    """Read from the package without importing it, which would take a good part of a refresh."""
    package = find_spec("plotly")
    assert package and package.origin
    return (Path(package.origin).parent / "package_data" / PLOTLY).read_text(encoding="utf-8")


def render(page: Page, menu: Sequence[Link] = ()) -> str:
    """A page with no menu stands alone, as one file. It then holds plotly.js if it has a chart, and else no script."""
    charts = [each for block in page.blocks for each in (block.charts if isinstance(block, Charts) else [block])]
    has_charts = any(isinstance(each, Chart) and each.figures for each in charts)
    return _template().render(
        page=page,
        menu=menu,
        root="../" * page.path.count("/"),
        drawn_at=datetime.now(UTC),
        mlflow=ui_address(),
        styles=STYLES,
        has_charts=has_charts,
        plotly=plotly_source() if has_charts and not menu else None,
    )
