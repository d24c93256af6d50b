"""Collects a range of a rig's raw signal from the write-ahead log, the captures and the excerpts.

It only reads the rig's directory, so the daemon may be running.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO

from shm_daemon.config.model import RigConfig
from shm_daemon.errors import InputError
from shm_daemon.recordings.composition import slice_recording
from shm_daemon.recordings.reading import open_any_recording
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording
from shm_daemon.service.raw_signal import AnyRecording, SignalDecoder
from shm_daemon.storage.raw_history import (
    CAPTURE_DIRECTORY_NAME,
    LOG_DIRECTORY_NAME,
    ExcerptDirectory,
    SeekIndex,
)
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal_segments import read_stored_frames

_MAX_FILE_PULSES = 2**23
"""Of tip timing, which is held in memory: 64 MB."""


@dataclass
class SignalRange:
    """The part of a rig's signal to export, in epoch seconds by the data's clock."""

    start_s: float
    end_s: float
    window_ends_s: dict[str, float] = field(default_factory=dict)
    """By channel: the time of a live window's last sample, shortly before `start_s`. The export
    starts after it, so that `analyze` forms the same windows."""

    @property
    def earliest_s(self) -> float:
        return min([self.start_s, *self.window_ends_s.values()])

    def get_start_s(self, recording: Recording) -> float:
        ends_s = [self.window_ends_s[n] for n in recording.channels if n in self.window_ends_s]
        return max(ends_s) + 1 / recording.sample_rate_hz if ends_s else self.start_s


class SignalCollector:
    """The log has priority, since it has no holes. The files supply the time before it."""

    def __init__(self, rig_directory: Path, config: RigConfig) -> None:
        self._directory, self._config = rig_directory, config
        self.warnings: list[str] = []
        self.is_thinned = False
        """Whether a capture or an excerpt was used."""

    def collect_recordings(
        self, signal_range: SignalRange, spool: IO[bytes]
    ) -> Iterator[AnyRecording]:
        """Yield recordings that do not overlap. They may read `spool`, until the next call."""
        spool.seek(0)  # the recordings of an earlier range have been written
        waveforms, arrivals_start_s = [], math.inf
        for recording in self._decode_log(signal_range, spool):
            if isinstance(recording, Recording):
                waveforms.append(recording)
            else:
                arrivals_start_s = min(arrivals_start_s, _get_start_s(recording))
                yield recording
        stored = sorted(self._open_stored_recordings(signal_range), key=_get_start_s)
        end_s = -math.inf
        for arrivals in (r for r in stored if isinstance(r, ArrivalRecording)):
            if end_s <= _get_start_s(arrivals) and _get_end_s(arrivals) <= arrivals_start_s:
                self.is_thinned, end_s = True, _get_end_s(arrivals)
                yield arrivals
        stored_waveforms = [recording for recording in stored if isinstance(recording, Recording)]
        for channels in _group_channels([*waveforms, *stored_waveforms]):
            yield from self._slice_stream(signal_range, channels, stored_waveforms, waveforms)

    def _slice_stream(
        self,
        signal_range: SignalRange,
        channels: list[str],
        stored: list[Recording],
        logged: list[Recording],
    ) -> Iterator[Recording]:
        """Yield the range's part of those recordings that have `channels`, each sample once."""
        names = set(channels)
        logged = [recording for recording in logged if recording.channels[0] in names]
        log_start_s = min(map(_get_start_s, logged), default=math.inf)
        covered_s, end_s = -math.inf, min(signal_range.end_s, log_start_s)
        for recording in (r for r in stored if r.channels[0] in names):
            start_s = max(signal_range.get_start_s(recording), covered_s)
            if part := slice_recording(recording, start_s, end_s, channels):
                self.is_thinned, covered_s = True, _get_end_s(part)
                yield part
        for recording in logged:
            start_s = signal_range.get_start_s(recording)
            if part := slice_recording(recording, start_s, signal_range.end_s, channels):
                yield part

    def _decode_log(self, signal_range: SignalRange, spool: IO[bytes]) -> Iterator[AnyRecording]:
        start_s, end_s = signal_range.earliest_s, signal_range.end_s
        points = list(SeekIndex(self._directory).read_points()) or [CommitState()]
        if not (indices := _select_intervals(points, start_s, end_s)):
            return
        first, later = points[indices[0]], points[indices[-1] + 1 :]
        frames = read_stored_frames(
            self._directory / LOG_DIRECTORY_NAME,
            first.offset,
            later[0].offset if later else math.inf,
        )
        decoder = SignalDecoder(self._config, first.decoder_states, spool)
        yield from decoder.decode_frames(frames, start_s, end_s, _MAX_FILE_PULSES)
        if not decoder.is_complete:
            self.warnings.append("a part of the log is damaged, or was trimmed while it was read")

    def _open_stored_recordings(self, signal_range: SignalRange) -> Iterator[AnyRecording]:
        """Yield the captures and excerpts that reach into the range."""
        captures = (self._directory / CAPTURE_DIRECTORY_NAME).glob("*.npz")
        for path in *captures, *ExcerptDirectory(self._directory).list_paths():
            try:
                recording = open_any_recording(path)
            except InputError as error:
                self.warnings.append(f"left out {error}")
                continue
            start_s, end_s = _get_start_s(recording), _get_end_s(recording)
            if start_s < signal_range.end_s and end_s > signal_range.earliest_s:
                yield recording


def _select_intervals(points: Sequence[CommitState], start_s: float, end_s: float) -> list[int]:
    """Return the indices of the seek points after which the log may hold data of the range.

    A point has the start times of each source's last block. Its interval ends within the blocks
    of the next point, and so before those of the one after it.
    """
    times_s = [[time_s for time_s, _ in point.source_times_s.values()] for point in points]
    lower_s = [min(times, default=-math.inf) for times in times_s]
    upper_s = [max(times, default=math.inf) for times in times_s]
    return [
        index
        for index, bounds_s in enumerate(pairwise([*lower_s, -math.inf]))
        if min(bounds_s) <= end_s and max([*upper_s, math.inf][index : index + 3]) >= start_s
    ]


def _group_channels(recordings: Iterable[Recording]) -> list[list[str]]:
    """Return the channels of each stream: of the recordings that are linked by shared channels."""
    groups: list[list[str]] = []
    for channels in dict.fromkeys(recording.channels for recording in recordings):
        linked = [group for group in groups if not set(group).isdisjoint(channels)]
        merged = dict.fromkeys(name for group in (*linked, channels) for name in group)
        groups = [*(group for group in groups if group not in linked), list(merged)]
    return groups


def _get_start_s(recording: AnyRecording) -> float:
    return recording.start_s or 0.0


def _get_end_s(recording: AnyRecording) -> float:
    return _get_start_s(recording) + recording.duration_s
