"""Decodes a range of the write-ahead log into recordings, for captures, excerpts and `export`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from shm_daemon.common.channel_names import make_natural_sort_key
from shm_daemon.common.serialization import unpack
from shm_daemon.config.model import RigConfig
from shm_daemon.recordings.composition import Part, compose_recording
from shm_daemon.recordings.recording import Recording
from shm_daemon.recordings.tip_timing import ArrivalRecording
from shm_daemon.records.arrays import Array
from shm_daemon.records.inputs import Block, Message
from shm_daemon.records.tip_timing import ArrivalBlock
from shm_daemon.service import routing
from shm_daemon.storage.wal_segments import Frame
from shm_daemon.windowing.events import BlockEvent
from shm_daemon.windowing.sequencing import BufferedChunk, join_rpm
from shm_daemon.windowing.windower import Windower, WindowLength

_WINDOW_LENGTH = WindowLength(16_384, is_fixed=True)
"""The windower only sequences and aligns the blocks, so its windows are discarded."""
_SPOOLED_VALUES = 2**13
"""Small blocks are joined to at least this size, so that their index takes little memory."""

type AnyRecording = Recording | ArrivalRecording


class _SpooledArray(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _SourceRun:
    """Gapless blocks of one source. They are spooled to a file, since they can be gigabytes."""

    def __init__(self, spool: IO[bytes], block: Block, position: int) -> None:
        self._spool, self._start_s = spool, block.time_s
        self._channels, self._rate_hz = block.channels, block.sample_rate_hz
        self.start = self.stop = position
        self.max_block_samples = 0
        self._chunks: list[BufferedChunk] = []
        self._samples: list[_SpooledArray] = []
        self._speeds_rpm: list[_SpooledArray | float] = []
        """One for each of `_samples`."""
        self._has_rpm = False

    def append_chunk(self, chunk: BufferedChunk) -> None:
        self._chunks.append(chunk)
        self.stop = chunk.stop
        self.max_block_samples = max(self.max_block_samples, chunk.stop - chunk.start)
        if (self.stop - self._chunks[0].start) * len(self._channels) >= _SPOOLED_VALUES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered blocks to the spool."""
        if not (chunks := self._chunks):
            return
        self._samples.append(self._write_array(np.hstack([chunk.samples for chunk in chunks])))
        rpm = join_rpm(chunks, chunks[0].start, self.stop)
        rpm = math.nan if rpm is None else rpm
        self._has_rpm |= bool(np.isfinite(rpm).any())
        self._speeds_rpm.append(rpm if isinstance(rpm, float) else self._write_array(rpm))
        self._chunks = []

    def to_recording(self) -> Recording:
        return Recording(
            "the write-ahead log",
            self._rate_hz,
            self._channels,
            self.stop - self.start,
            lambda _length: map(self._read_array, self._samples),
            self._read_speeds if self._has_rpm else None,
            self._start_s,
        )

    def _write_array(self, array: Array) -> _SpooledArray:
        spooled = _SpooledArray(self._spool.tell(), array.shape, array.dtype)
        self._spool.write(np.ascontiguousarray(array).data)
        return spooled

    def _read_array(self, spooled: _SpooledArray) -> Array:
        self._spool.seek(spooled.offset)
        data = self._spool.read(math.prod(spooled.shape) * spooled.dtype.itemsize)
        return np.frombuffer(data, spooled.dtype).reshape(spooled.shape)

    def _read_speeds(self, _length: int) -> Iterator[Array]:
        for samples, rpm in zip(self._samples, self._speeds_rpm, strict=True):
            yield (
                np.full(samples.shape[1], rpm) if isinstance(rpm, float) else self._read_array(rpm)
            )


class SignalDecoder:
    """Turns frames into one recording for each gapless run of each clock.

    A channel is NaN while it is missing and others of its clock are not.
    """

    def __init__(
        self, config: RigConfig, decoder_states: dict[str, dict[str, Any]], spool: IO[bytes]
    ) -> None:
        """`decoder_states` are those at the first frame. The recordings read from `spool`."""
        self._decoder_states, self._spool = decoder_states, spool
        self._find_streams = routing.make_router(config.streams)
        self._windower = Windower(config, lambda _block: _WINDOW_LENGTH)
        self.is_complete = True
        """False once a frame was damaged or missing."""

    def decode_frames(
        self,
        frames: Iterable[Frame],
        start_s: float = -math.inf,
        end_s: float = math.inf,
        max_pulse_count: float = math.inf,
    ) -> Iterator[AnyRecording]:
        """Yield the blocks of `frames` that reach into the range from `start_s` to `end_s`.

        Tip timing is held in memory, so it is yielded whenever it has `max_pulse_count` pulses.
        """
        runs_by_timebase: dict[tuple[str, float, int], list[_SourceRun]] = defaultdict(list)
        last_runs: dict[tuple[object, ...], _SourceRun] = {}
        arrivals: list[ArrivalBlock] = []
        pulse_count = 0
        for item in self._decode_items(frames):
            if isinstance(item, ArrivalBlock):
                if item.span_s and start_s <= item.time_s <= end_s:
                    arrivals.append(item)
                    pulse_count += sum(map(len, item.arrivals_s))
                if pulse_count >= max_pulse_count:
                    yield ArrivalRecording.from_blocks(arrivals)
                    arrivals, pulse_count = [], 0
                continue
            block, chunk = item.block, item.chunk
            block_end_s = block.time_s + block.samples.shape[1] / block.sample_rate_hz
            if chunk is None or block_end_s <= start_s or block.time_s >= end_s:
                continue
            source = block.clock, block.channels
            run = last_runs.get(source)
            if not (run and item.is_contiguous and run.stop == chunk.start):
                if run:
                    run.flush()
                run = last_runs[source] = _SourceRun(self._spool, block, chunk.start)
                rate_hz = self._windower.get_clock(block).sample_rate_hz
                runs_by_timebase[block.clock, rate_hz, chunk.offset].append(run)
            run.append_chunk(chunk)
        for run in last_runs.values():
            run.flush()
        if arrivals:
            yield ArrivalRecording.from_blocks(arrivals)
        for runs in runs_by_timebase.values():
            yield from map(_merge_runs, _group_overlapping_runs(runs))

    def _decode_items(self, frames: Iterable[Frame]) -> Iterator[BlockEvent | ArrivalBlock]:
        for frame in frames:
            self.is_complete &= frame.batch is not None
            for entry in frame.batch.inputs if frame.batch else ():
                if isinstance(entry, Message):
                    yield from self._decode_message(entry)

    def _decode_message(self, message: Message) -> list[BlockEvent | ArrivalBlock]:
        items: list[BlockEvent | ArrivalBlock] = []
        for stream in self._find_streams(message.topic):
            with suppress(Exception):  # the pipeline has reported it
                for item in routing.decode_message(stream, message, self._decoder_states):
                    if isinstance(item, Block):
                        events = self._windower.process_block(item)
                        items += (event for event in events if isinstance(event, BlockEvent))
                    elif isinstance(item, ArrivalBlock):
                        items.append(item)
                    else:
                        self._windower.report_speed(item.rpm)
        return items


@contextmanager
def open_signal_decoder(
    config: RigConfig, packed_decoder_states: bytes, spool_directory: Path
) -> Iterator[SignalDecoder]:
    """Yield a decoder with a temporary spool. Its recordings are readable until the exit."""
    decoder_states = unpack(packed_decoder_states, dict[str, dict[str, Any]])
    with TemporaryFile(dir=spool_directory) as spool:
        yield SignalDecoder(config, decoder_states, spool)


def _group_overlapping_runs(runs: list[_SourceRun]) -> list[list[_SourceRun]]:
    """Split `runs`, which share their positions, wherever none of them has a sample."""
    groups: list[list[_SourceRun]] = []
    stop = -math.inf
    for run in sorted(runs, key=lambda run: run.start):
        if run.start > stop:
            groups.append([])
        groups[-1].append(run)
        stop = max(stop, run.stop)
    return groups


def _merge_runs(runs: list[_SourceRun]) -> Recording:
    """Return `runs` as one recording.

    A range of the log may begin or end between the messages of one instant. So a first or last
    block that only some sources have is dropped.
    """
    start, stop = runs[0].start, max(run.stop for run in runs)
    block_samples = max(run.max_block_samples for run in runs)
    common_start = max(run.start for run in runs if run.start <= start + block_samples)
    common_stop = min(run.stop for run in runs if run.stop >= stop - block_samples)
    if common_start < common_stop:
        start, stop = common_start, common_stop
    parts = [Part(run.start - start, run.to_recording()) for run in runs]
    sources = {part.recording.channels for part in parts}
    sorted_sources = sorted(sources, key=lambda names: make_natural_sort_key(names[0]))
    channels = dict.fromkeys(name for names in sorted_sources for name in names)
    return compose_recording(parts, list(channels), stop - start)
