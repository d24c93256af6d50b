"""Recordings that are made of others: a slice of one, or several side by side."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shm_daemon.recordings.recording import ChunkReader, Recording, SampleQueue
from shm_daemon.records.arrays import Array


class Part(NamedTuple):
    """A gapless recording within a composed one."""

    start: int
    """The index of its first sample. Samples outside the composed recording are dropped."""
    recording: Recording

    @property
    def stop(self) -> int:
        return self.start + self.recording.sample_count


class _Layer(NamedTuple):
    """The values of `rows`, from sample `start` to before `stop`."""

    start: int
    stop: int
    rows: list[int]
    read_chunks: ChunkReader


def compose_recording(
    parts: Iterable[Part], channels: Sequence[str], sample_count: int
) -> Recording:
    """Return `sample_count` samples of `channels`, which are NaN where no part has them.

    The parts are dated, and have one sample rate. Their speed is None or one value per sample.
    """
    parts = sorted(parts, key=lambda part: part.start)
    row_by_name = {name: row for row, name in enumerate(channels)}
    sample_layers: list[_Layer] = []
    speed_layers: list[_Layer] = []
    for part in parts:
        start, stop, recording = part.start, part.stop, part.recording
        rows = [row_by_name[name] for name in recording.channels]
        sample_layers.append(_Layer(start, stop, rows, recording.read_chunks))
        if callable(recording.rpm) and not (speed_layers and speed_layers[-1].stop >= stop):
            speed_layers.append(_Layer(start, stop, [0], recording.rpm))

    def read_speeds(length: int) -> Iterator[Array]:
        return (chunk[0] for chunk in _read_layers(speed_layers, 1, sample_count, length))

    first_start, first = parts[0]
    return Recording(
        first.name,
        first.sample_rate_hz,
        tuple(channels),
        sample_count,
        partial(_read_layers, sample_layers, len(channels), sample_count),
        read_speeds if speed_layers else None,
        (first.start_s or 0.0) - first_start / first.sample_rate_hz,
    )


def slice_recording(
    recording: Recording, start_s: float, end_s: float, channels: Sequence[str]
) -> Recording | None:
    """Return the samples of a dated, gapless `recording` from `start_s` to before `end_s`.

    The result has `channels`, which include the recording's. It is None if no sample remains.
    """
    offsets_s = np.array([start_s, end_s]) - (recording.start_s or 0.0)
    indices = np.rint(offsets_s * recording.sample_rate_hz).clip(0, recording.sample_count)
    start, stop = indices.astype(int).tolist()
    if start >= stop:
        return None
    return compose_recording([Part(-start, recording)], channels, stop - start)


def _read_layers(
    layers: Sequence[_Layer], row_count: int, sample_count: int, length: int
) -> Iterator[Array]:
    """Yield chunks [row, sample] of `length` samples. `layers` are sorted by their start."""
    pending = deque(layer for layer in layers if layer.stop > 0)
    active: list[tuple[_Layer, SampleQueue]] = []
    for start in range(0, sample_count, length):
        stop = min(start + length, sample_count)
        while pending and pending[0].start < stop:
            layer = pending.popleft()
            active.append((layer, queue := SampleQueue(layer.read_chunks(length))))
            _discard_samples(queue, -layer.start, length)
        pieces = [
            queue.pop_samples(min(layer.stop, stop) - max(layer.start, start))
            for layer, queue in active
        ]
        dtype = np.result_type(np.float32, *{piece.dtype for piece in pieces})
        chunk = np.full((row_count, stop - start), np.nan, dtype)
        for (layer, _), piece in zip(active, pieces, strict=True):
            first = max(layer.start - start, 0)
            chunk[layer.rows, first : first + piece.shape[-1]] = piece
        active = [(layer, queue) for layer, queue in active if layer.stop > stop]
        if stop == sample_count:  # a file's checksum is verified at its end
            for layer, queue in active:
                _discard_samples(queue, layer.stop - stop, length)
        yield chunk


def _discard_samples(queue: SampleQueue, count: int, length: int) -> None:
    """Pop `count` samples, at most `length` at a time."""
    for start in range(0, count, length):
        queue.pop_samples(min(length, count - start))
