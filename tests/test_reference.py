"""docs/configuration.md is generated from the config model.

After a change to a setting, `python -m tests.test_reference` regenerates its tables.
"""

import json
from importlib.metadata import entry_points
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from shm_daemon.config.model import Config, HookEntry, SinkEntry, StreamEntry
from tests.field_docstrings import read_field_docstrings

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- The rest is written by `python -m tests.test_reference`. -->\n"
PLUGIN_GROUPS = {StreamEntry: "decoders", SinkEntry: "sinks", HookEntry: "hooks"}


def find_models(annotation, key_path):
    """Yield each settings model within a type annotation, with its key path."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield key_path, annotation
    suffix = {dict: ".NAME", list: "[]", tuple: "[]"}.get(get_origin(annotation), "")
    for argument in get_args(annotation):
        yield from find_models(argument, key_path + suffix)


def list_choices(annotation):
    """Return the literal values that a type annotation allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (Union, UnionType, Annotated, tuple):
        return [
            value for a in get_args(annotation) if a is not NoneType for value in list_choices(a)
        ]
    return []


def format_row(key, field, text):
    default = "required" if field.is_required() else ""
    if not (default or field.default_factory or field.default in (None, (), [], {}, "")):
        default = f"`{json.dumps(to_jsonable_python(field.default)).strip(chr(34))}`"
    if options := list_choices(field.annotation):
        text += f" Choices: {', '.join(f'`{option}`' for option in options)}."
    return f"| `{key}` | {'' if key == 'name' else default} | {text} |"


def format_sections(key_path, model, heading=None):
    """Yield the Markdown of the table of `model`, then that of its nested models and plugins."""
    model.model_rebuild()
    fields = {key: field for key, field in model.model_fields.items() if key != "plugin"}
    level = "###" if heading or key_path.count(".") > 1 else "##"
    yield f"\n{level} {heading or (f'`{key_path}`' if key_path else 'Top level')}\n"
    yield "| key | default | meaning |\n|---|---|---|"
    docstrings = read_field_docstrings(model)
    yield from (format_row(key, field, docstrings[key]) for key, field in fields.items())
    for key, field in fields.items():
        for nested_path, nested_model in find_models(
            field.annotation, f"{key_path}.{key}".lstrip(".")
        ):
            yield from format_sections(nested_path, nested_model)
    if model in PLUGIN_GROUPS:
        for entry in sorted(entry_points(group=f"shm_daemon.{PLUGIN_GROUPS[model]}")):
            if entry.value.startswith("shm_plugins."):
                yield from format_sections(
                    key_path, entry.load(), f"`{key_path}` with `type: {entry.name}`"
                )


def format_page():
    introduction, _ = PAGE.read_text().split(MARKER)
    return introduction + MARKER + "\n".join(format_sections("", Config)) + "\n"


def test_reference_page_matches_config_model():
    assert PAGE.read_text() == format_page(), "run `python -m tests.test_reference`"


if __name__ == "__main__":
    PAGE.write_text(format_page())
