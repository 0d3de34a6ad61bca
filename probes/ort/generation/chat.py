"""A model's chat template, which turns a prompt into the user's turn of a conversation."""

import json
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.local import read_text
from bitwatch.probes.ort.generation.language_model import read_table

TEMPLATE, SETTINGS = "chat_template.jinja", "tokenizer_config.json"
# Some templates write today's date, which would make every night's inputs new.
TODAY = date(2025, 1, 1)


def chat_template(find: Callable[[str], Path | None]) -> Callable[[str], str]:
    """`find` gives a file that lies beside the tokenizer."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    file, settings_file = find(TEMPLATE), find(SETTINGS)
    settings = read_table(settings_file) if settings_file else {}
    source = read_text(file) if file else settings.get("chat_template")
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
        source = next(named, {}).get("template")
    if not isinstance(source, str):
        raise UserError(
            f"chat_template: there is no {TEMPLATE} beside the tokenizer, and no template in a {SETTINGS}. "
            "Save one there, or remove chat_template (--chat-template)."
        )
    special = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    # These settings and names are those that templates are written for.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime, **special}
    environment.filters["tojson"] = _as_json

    def render(text: str) -> str:
        try:
            template = environment.from_string(source)
            return template.render(messages=[{"role": "user", "content": text}], add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise UserError(
                f"the chat template in {file or settings_file} fails: {one_line(error, 200)}. "
                "Correct it, or remove chat_template (--chat-template)."
            ) from None

    return render


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _as_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)
