"""The outputs of a rig's monitor that belong to no analyzer."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.damage import DamageState
from shm_daemon.records.record import (
    Record,
    RetentionPriority,
    Row,
    make_numeric_fields,
    make_text_fields,
)
from shm_daemon.records.signals import Speed


class LogEntry(Record, frozen=True, tag="note"):
    """A line of the rig's logbook: a command, a gap, a frozen baseline, a rejected sweep."""

    retention_priority = RetentionPriority.LOGBOOK

    subject: str
    message: str
    by: str = ""

    def to_rows(self) -> Iterator[Row]:
        yield {}, make_text_fields(subject=self.subject, message=self.message, by=self.by)


class ServiceMetrics(Record, frozen=True, tag="daemon"):
    """The daemon's counters and gauges. The service adds these; the monitor never does."""

    retention_priority = RetentionPriority.SERVICE_METRICS

    values: dict[str, float]

    def to_rows(self) -> Iterator[Row]:
        yield {}, make_numeric_fields(**self.values)


class Result(Struct, frozen=True):
    """A record with the article and the time that it belongs to."""

    article: str
    time_s: float
    record: Record

    @property
    def measurement(self) -> str:
        return self.record.get_measurement()


Condition = Literal["healthy", "learning", "unknown", "alarmed"]


class BaselineInfo(Struct, frozen=True):
    """One of an article's baselines."""

    name: str
    """Of its file in the rig's `baselines` directory."""
    time_s: float | None
    """When it was frozen, by the data's clock. None if it came from the config."""
    description: str


class RigStatus(Struct, frozen=True):
    """A summary of the rig's present state."""

    rig: str
    article: str
    condition: Condition
    reason: str
    speed: Speed
    data_time_s: float | None
    """Of the newest sample, by the source's clock."""
    heard_s: float | None
    """When data last arrived, by the daemon's clock, to within a tick."""
    evidence: float | None
    """The health index: the greatest statistic over its threshold, squared."""
    learned_fraction: float | None
    """None unless learning."""
    channels: dict[str, str]
    """Every channel, with its fault or an empty string."""
    units: dict[str, str]
    alarms: tuple[AlarmEvent, ...]
    """The latest event of each open alarm, with the present figures."""
    damage: DamageState | None
    gaps: int
    repeats: int
    baseline: str = ""
    """The name of the baseline in use; empty if there is none."""
    bypasses: dict[str, float] = {}
    """By channel: when its bypass ends, by the daemon's clock."""
    notices: tuple[str, ...] = ()
    """What the rig lacks although no alarm is due, such as a hook or an analysis."""
