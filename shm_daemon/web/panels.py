"""Panels, the units of the page and the report, and the inputs from which they are made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from shm_daemon.records.alarms import ROTOR_KINDS, AlarmEvent
from shm_daemon.records.results import RigStatus
from shm_daemon.storage.queries import ChannelResult, History, TimeRange
from shm_daemon.web.formatting import TimeZone

type Json = dict[str, Any]


def is_rotor_finding(event: AlarmEvent) -> bool:
    """Return whether `event` reports on the rotor, and not on a failure to monitor it."""
    if event.kind == "mistuning":
        return "blade" in event.details
    return event.kind in (*ROTOR_KINDS, "change")


class TableRow(Struct, frozen=True):
    cells: list[str]
    flagged: bool = False
    """Whether the row is highlighted."""
    key: str = ""
    """The argument of the row's button on the page: a channel, or the id of a captured alarm."""
    time_s: float | None = None
    """Where a click on the first cell sets the page's cursor."""


class Table(Struct, frozen=True):
    header: list[str]
    rows: list[TableRow]


class Panel(Struct, frozen=True):
    """A titled figure or table. If it has neither, the caption gives the reason."""

    id: str
    title: str
    caption: str
    figure: Json | None = None
    """For plotly.js, which interprets markup in it. All other fields are displayed verbatim."""
    table: Table | None = None


@dataclass(frozen=True)
class PanelContext:
    """The inputs of one article's figures."""

    history: History
    article_range: TimeRange
    """The entire test."""
    selected_range: TimeRange
    """The part of it that trends display."""
    alarm_events: Sequence[AlarmEvent]
    time_zone: TimeZone
    live_status: RigStatus | None = None
    """The rig's present status on the page; None in a report, and for an earlier article."""
    cursor_s: float | None = None
    """The time that the page's user has selected, if any."""
    compared_range: TimeRange | None = None
    """The entire test of another article, to overlay."""

    @property
    def raised_alarms(self) -> list[AlarmEvent]:
        """The events that raised an alarm about a change of the rotor, in order of arrival."""
        return [e for e in self.alarm_events if e.state == "raised" and is_rotor_finding(e)]


@dataclass(frozen=True)
class ChannelContext:
    """The further inputs of one channel's figures."""

    name: str
    unit: str
    cursor_range: TimeRange
    """Ends at the time for which a single spectrum or vector is displayed."""
    result: ChannelResult
    """The last one in `cursor_range`."""
    reference_range: TimeRange | None = None
    """Ends at the time of a further spectrum to overlay, which may be another article's."""
