"""The options with which `report` and `export` select a part of a rig's past."""

import math
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from shm_daemon.errors import InputError

if TYPE_CHECKING:
    from shm_daemon.storage.store import Store

StartTime = Annotated[
    str | None,
    typer.Option("--from", metavar="TIME", help="ISO 8601; local time if it has no offset."),
]
EndTime = Annotated[
    str | None, typer.Option("--to", metavar="TIME", help="Likewise. Default: the test's end.")
]


def parse_time_range(start: str | None, end: str | None) -> tuple[float, float]:
    """Convert `--from` and `--to` to epoch seconds, which are infinite for a missing one."""
    start_s, end_s = _parse_time("--from", start, -math.inf), _parse_time("--to", end, math.inf)
    if start_s >= end_s:
        raise InputError(f"--from {start} must be before --to {end}")
    return start_s, end_s


def select_article(
    store: Store, rig: str, requested: str | None, start_s: float, end_s: float
) -> str:
    """Validate the `requested` article, or by default return the last with windows in the range.

    The next rotor is often mounted before the last one's results are looked at.
    """
    from shm_daemon.settings import format_suggestion

    articles = store.list_articles()
    names = [article.name for article in articles]
    if not names:
        raise InputError(f"{rig} has no results yet")
    if requested is None:
        ranks = [
            (False, False)
            if first_s is None or last_s is None
            else (first_s <= end_s and last_s >= start_s, True)
            for _, first_s, last_s in articles
        ]
        return names[max(range(len(names)), key=lambda index: (ranks[index], index))]
    if requested not in names:
        raise InputError(
            f"{rig} has had no article {requested!r}; {format_suggestion(requested, names)}"
        )
    return requested


def _parse_time(option: str, text: str | None, default_s: float) -> float:
    try:
        return (
            default_s if text is None else datetime.fromisoformat(text.strip().upper()).timestamp()
        )
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{option} {text!r} is not an ISO 8601 time, such as 2026-01-31T22:00"
        ) from error
