"""The base class of every config section, and the field types that sections share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    ValidationInfo,
    model_validator,
)

from shm_daemon.errors import InputError

MAX_NAME_LENGTH = 64


class UnknownKeyError(InputError):
    """A config section has `key`, which is not among its `valid_keys`."""

    def __init__(self, key: str, valid_keys: Iterable[str]) -> None:
        # YAML reads {above: 2,5} as the keys `above` and `5`.
        is_decimal_part = re.match(r"\d", str(key))
        advice = (
            "write numbers without commas, as in 2.5"
            if is_decimal_part
            else format_suggestion(key, valid_keys)
        )
        super().__init__(f"unknown key; {advice}")
        self.key = key


def normalize_key(key: object) -> str:
    """Return `key` as a field name: in lower case, with underscores for hyphens."""
    return str(key).strip().lower().replace("-", "_")


class Settings(BaseModel):
    """A frozen config section that rejects unknown keys. Its fields' docstrings are its manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,  # a value may be a secret
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        """Normalize the keys and reject unknown ones. A key with no value keeps its default."""
        if not isinstance(data, dict):
            return data
        normalized = {}
        for key, value in data.items():
            if (name := normalize_key(key)) not in cls.model_fields:
                raise UnknownKeyError(key, cls.model_fields)
            if name in normalized:
                raise ValueError(f"{name!r} is given twice")
            if value is not None or NoneType in get_args(cls.model_fields[name].annotation):
                normalized[name] = value
        return normalized


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return `path` relative to the `config_dir` of the validation context."""
    config_dir: Path = (info.context or {}).get("config_dir", Path())
    return config_dir / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
"""A path, relative to the config file."""


def _require_ascending(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError("write it as [low, high], with low below high")
    return span


Span = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_require_ascending)]
"""A range [low, high] of frequency or speed."""


def check_name(name: str, subject: str = "this") -> str:
    """Return `name` if it is a valid `Name`; otherwise raise `InputError` about `subject`."""
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            f"{name[:80]!r} cannot name {subject}: use up to {MAX_NAME_LENGTH} letters, digits, "
            "dots, - and _"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
"""Valid as a directory name, an MQTT topic level and an InfluxDB tag."""


def format_suggestion(mistyped: str, choices: Iterable[str]) -> str:
    """Return advice for an error message: the choice closest to `mistyped`, or else all of them."""
    choices = sorted(choices)
    matches = get_close_matches(mistyped.lower(), choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"
