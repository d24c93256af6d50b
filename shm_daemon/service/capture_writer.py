"""Writes a capture's recordings under the names of its alarms."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording
from shm_daemon.recordings.writing import save_any_recording


class AlarmLocation(NamedTuple):
    """The time of an alarm, and a channel that it is about, or an empty string."""

    time_s: float
    channel: str

    def compute_distance(self, recording: Recording) -> tuple[bool, float]:
        """Return a sort key: whether `recording` lacks the channel, then the gap in seconds."""
        elapsed_s = self.time_s - (recording.start_s or 0.0)
        gap_s = max(-elapsed_s, elapsed_s - recording.duration_s, 0.0)
        return self.channel not in recording.channels, gap_s


def save_capture(
    recordings: Iterable[Recording | ArrivalRecording],
    alarms: Mapping[str, AlarmLocation],
    directory: Path,
) -> None:
    """Write `recordings` to `directory`, named after the first of `alarms`, by id.

    `ID.npz` is the waveform nearest to that alarm. The first alarm's comes last, and marks
    completion. Tip timing goes to `ID.npz` if it is alone, and otherwise to `ID.tip-timing.npz`.
    """
    first_id, recordings = next(iter(alarms)), list(recordings)
    waveforms = [recording for recording in recordings if isinstance(recording, Recording)]
    paths = [directory / f"{first_id}.{number:03}.npz" for number in range(1, len(waveforms) + 1)]
    for waveform, path in zip(waveforms, paths, strict=True):
        save_any_recording(path, waveform)
    for arrivals in (r for r in recordings if isinstance(r, ArrivalRecording)):
        suffix = ".tip-timing.npz" if waveforms else ".npz"
        for alarm_id in reversed(list(alarms)):
            save_any_recording(directory / f"{alarm_id}{suffix}", arrivals)
    for alarm_id, location in reversed(list(alarms.items())) if waveforms else ():
        distances = list(map(location.compute_distance, waveforms))
        alarm_path = directory / f"{alarm_id}.npz"
        alarm_path.unlink(missing_ok=True)
        nearest_path = paths[distances.index(min(distances))]
        (os.rename if alarm_id == first_id else os.link)(nearest_path, alarm_path)
