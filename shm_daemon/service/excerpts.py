"""Selects the excerpts of the signal that outlive the write-ahead log: dwells, and entire cycles.

Each speed has its own schedule, so no dwell at a new speed is missed.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from shm_daemon.common.serialization import pack
from shm_daemon.records.cycles import Cycle
from shm_daemon.records.detection import Detection
from shm_daemon.records.results import Result
from shm_daemon.records.signals import Speed
from shm_daemon.storage.store import CommitState

EXCERPT_WINDOWS = 3
"""The length of an excerpt that is no cycle: enough for `check` and for a modal fit."""
MAX_EXCERPT_DUTY = 0.05
"""Of the signal with one label. It bounds the cost of decoding and writing the excerpts."""
MAX_EXCERPT_BYTES_PER_S = 500_000
"""Of signal with one label. It lowers the duty above 10 MB/s, where CPU time is scarce."""
MAX_EXCERPT_BUDGET_FRACTION = 0.25
"""A longer cycle would displace too much of the rest of the test."""
SPEED_BIN_RATIO = 1.02
DWELL_TOLERANCE = 0.005
"""Relative. An excerpt whose speed moves further is part of a slow ramp, and is abandoned."""
CYCLE_LABEL, RAMP_LABEL, NO_SPEED_LABEL = "cycle", "ramp", "no-speed"


class Excerpt(Struct):
    """A range of the log."""

    article: str
    label: str
    """A dwell's speed bin, such as `6030rpm`, or one of the other labels."""
    start_offset: int
    packed_decoder_states: bytes
    start_s: float
    """In seconds of signal."""
    rpm: float | None
    stop_offset: int = 0


class ExcerptSchedule(Struct):
    """Its decisions depend only on the log, so a replay repeats them."""

    article: str = ""
    article_offset: int = 0
    """At which the article's signal begins."""
    due_offsets: dict[str, int] = {}
    """By label: from which its next excerpt is taken."""
    open_excerpts: dict[str, Excerpt] = {}
    """By label."""
    finished: list[Excerpt] = []
    """Those that are not yet saved."""

    def update(
        self,
        results: Sequence[Result],
        commit_state: CommitState,
        signal_s: float,
        window_s: float,
        budget_bytes: float,
    ) -> None:
        """Open and finish excerpts at the end of a frame that gave `results`."""
        offset = commit_state.offset
        for result in results:
            record, rpm = result.record, None
            if not isinstance(record, Cycle | Detection):
                continue
            if result.article != self.article:
                self.article, self.article_offset = result.article, offset
                self.due_offsets, self.open_excerpts = {}, {}
            self._abandon_long_excerpts(offset, budget_bytes)
            if isinstance(record, Cycle):
                label = CYCLE_LABEL
                self._finish_excerpt(label, offset, signal_s, budget_bytes)
            else:
                label, rpm = _make_label(record.speed), record.speed.rpm
                for excerpt in list(self.open_excerpts.values()):
                    if excerpt.rpm and abs((rpm or 0.0) / excerpt.rpm - 1) > DWELL_TOLERANCE:
                        del self.open_excerpts[excerpt.label]
                    elif excerpt.label != CYCLE_LABEL and (
                        signal_s - excerpt.start_s > (EXCERPT_WINDOWS - 0.5) * window_s
                    ):
                        self._finish_excerpt(excerpt.label, offset, signal_s, budget_bytes)
                rpm = rpm if record.speed.motion == "steady" else None
            if self._is_due(label, rpm, offset):
                states = pack(commit_state.decoder_states)
                excerpt = Excerpt(self.article, label, offset, states, signal_s, rpm)
                self.open_excerpts[label] = excerpt

    def _is_due(self, label: str, rpm: float | None, offset: int) -> bool:
        if not label or label in self.open_excerpts:
            return False
        if label == RAMP_LABEL and CYCLE_LABEL in self.due_offsets:  # cycles include their ramps
            return False
        if rpm and any(excerpt.rpm for excerpt in self.open_excerpts.values()):  # at a bin's edge
            return False
        return offset >= self.due_offsets.get(label, 0)

    def _abandon_long_excerpts(self, offset: int, budget_bytes: float) -> None:
        min_offset = offset - MAX_EXCERPT_BUDGET_FRACTION * budget_bytes
        excerpts = self.open_excerpts.items()
        self.open_excerpts = {k: v for k, v in excerpts if v.start_offset >= min_offset}

    def _finish_excerpt(
        self, label: str, offset: int, signal_s: float, budget_bytes: float
    ) -> None:
        """Finish the open excerpt of `label`, if any. The longer the test, the later the next."""
        excerpt = self.open_excerpts.pop(label, None)
        if excerpt and offset > excerpt.start_offset:
            excerpt.stop_offset = offset
            self.finished.append(excerpt)
            duty = min(MAX_EXCERPT_DUTY, budget_bytes / (offset - self.article_offset))
            size_bytes = offset - excerpt.start_offset
            if (duration_s := signal_s - excerpt.start_s) > 0:
                duty = min(duty, MAX_EXCERPT_BYTES_PER_S * duration_s / size_bytes)
            self.due_offsets[label] = excerpt.start_offset + round(size_bytes / duty)


def _make_label(speed: Speed) -> str:
    """Return the label of a window at `speed`; empty if the rig is stopped."""
    if speed.motion == "stopped":
        return ""
    if not speed.rpm:
        return NO_SPEED_LABEL
    if speed.motion != "steady":
        return RAMP_LABEL
    return f"{SPEED_BIN_RATIO ** round(math.log(speed.rpm, SPEED_BIN_RATIO)):.0f}rpm"
