"""Recognises dwells in one clock's windows, and averages their spectra."""

from collections.abc import Collection, Iterator

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.modes.estimation import SPEED_TOLERANCE, DwellSpectra, is_same_speed
from shm_daemon.analyzers.modes.spectrum import (
    SpectrumSum,
    add_cospectra,
    list_pairs,
    merge_spectra,
)
from shm_daemon.dsp.order_lines import compute_relative_sweep
from shm_daemon.records.arrays import Array
from shm_daemon.records.signals import Speed, Window

_BLOCK_S = 40.0
"""The interval between estimates. With one more window of up to 8 s, it is below a minute."""
_MIN_BLOCK_S = 10.0
"""A shorter dwell gives no estimate, and a dwell's shorter remainder no separate one."""
_HORIZON_S = 110.0
"""Older blocks are dropped while this much signal remains, which leaves about two minutes."""
_MAX_BLOCKS = 4
"""It limits the horizon of bursts."""
_MAX_PAUSE_S = 60.0
"""A longer pause in the signal ends the dwell."""
_MAX_SEGMENT_S = 4.0
"""A segment of 2 to 4 s resolves a damping ratio of 0.5% down to about 50 Hz."""
_MIN_SEGMENT_LIMIT, _MAX_SEGMENT_LIMIT = 2**12, 2**16
"""In samples. They take precedence at very low and very high sample rates."""


class DwellAverager(Struct):
    """Welch's method across windows, with longer segments than one window has room for."""

    channels: tuple[str, ...]
    sample_rate_hz: float
    run_samples: int = 0
    """Since the last gap."""
    segment_samples: int = 0
    """It grows with the longest gapless run, so that bursts have short segments."""
    remainder: Array | None = None
    """[channel, sample], float32: the samples from the next segment's start."""
    remainder_windows: list[tuple[float, Speed]] = []
    """The duration in s and the speed of each window that `block` does not count yet."""
    block: SpectrumSum | None = None
    """Since the last estimate."""
    earlier_blocks: list[SpectrumSum] = []
    dwell_rpm: float | None = None
    """The speed of the dwell's first window; None between dwells."""
    last_time_s: float = 0.0

    def add_window(
        self, window: Window, speed: Speed, faulty_channels: Collection[str]
    ) -> Iterator[DwellSpectra]:
        """Add a window at `speed`; yield the spectra of any estimate that is then due."""
        length, rpm = window.samples.shape[1], speed.rpm or 0.0
        if abs(window.time_s - length / self.sample_rate_hz - self.last_time_s) > _MAX_PAUSE_S:
            yield from self.flush()
        self.run_samples = length + (self.run_samples if window.is_contiguous else 0)
        segment_samples = max(self.segment_samples, self._choose_segment_length())
        is_steady = speed.motion in ("steady", "unmeasured") or (
            speed.motion != "stopped" and compute_relative_sweep(speed) <= SPEED_TOLERANCE
        )
        if self.dwell_rpm is not None and not (
            is_steady
            and is_same_speed(rpm, self.dwell_rpm)
            and segment_samples == self.segment_samples
        ):
            yield from self.flush()
            self._clear_dwell()
        self.segment_samples, self.last_time_s = segment_samples, window.time_s
        if not is_steady:
            return
        if self.dwell_rpm is None:
            self.dwell_rpm = rpm
        self._add_samples(window, speed, faulty_channels)
        block = self.block
        if block and block.end_s - block.start_s >= _BLOCK_S and block.has_enough_segments:
            yield self._close_block(block)

    def flush(self) -> Iterator[DwellSpectra]:
        """Yield the spectra of the estimate that is due because the signal has paused.

        That ends the dwell, unless the signal comes in bursts, which have to add up.
        """
        is_burst = self.run_samples < _MIN_BLOCK_S * self.sample_rate_hz
        block = self.block
        is_long_enough = block and block.end_s - block.start_s >= _MIN_BLOCK_S
        if (
            block
            and is_long_enough
            and (block.has_enough_segments or (self.earlier_blocks and not is_burst))
        ):
            yield self._close_block(block)
        if self.earlier_blocks and not is_burst:
            self._clear_dwell()

    def _clear_dwell(self) -> None:
        self.remainder = self.block = self.dwell_rpm = None
        self.remainder_windows, self.earlier_blocks = [], []

    def _choose_segment_length(self) -> int:
        """Return the largest power of two that fits the present gapless run and the limits."""
        limit = int(_MAX_SEGMENT_S * self.sample_rate_hz)
        limit = min(max(limit, _MIN_SEGMENT_LIMIT), _MAX_SEGMENT_LIMIT, self.run_samples)
        return 1 << (limit.bit_length() - 1)

    def _add_samples(self, window: Window, speed: Speed, faulty_channels: Collection[str]) -> None:
        """Add to `block` the periodogram of each segment that `window` completes."""
        if self.remainder is None or not window.is_contiguous:
            self.remainder = np.empty((len(self.channels), 0), np.float32)
        remainder_length, length = self.remainder.shape[1], window.samples.shape[1]
        samples = np.empty((len(self.channels), remainder_length + length), np.float32)
        samples[:, :remainder_length] = self.remainder
        for row, name in zip(samples, self.channels, strict=True):
            # NaN also voids the later segments that overlap a faulty window.
            is_faulty = name in faulty_channels
            row[remainder_length:] = (
                np.nan if is_faulty else window.samples[window.channels.index(name)]
            )
        self.remainder = samples
        self.remainder_windows.append((length / self.sample_rate_hz, speed))
        if samples.shape[1] < self.segment_samples:
            return
        hop_samples = self.segment_samples // 2
        shape = list_pairs(len(samples)).shape[1], hop_samples + 1
        # In place: the sum has megabytes.
        cospectrum_sum = self.block.cospectrum_sum if self.block else np.zeros(shape, np.float32)
        segment_counts = add_cospectra(samples, self.segment_samples, cospectrum_sum)
        self.remainder = samples[:, (samples.shape[1] // hop_samples - 1) * hop_samples :]
        durations_s, speeds = zip(*self.remainder_windows, strict=True)
        self.remainder_windows = []
        addition = SpectrumSum(
            cospectrum_sum=cospectrum_sum,
            segment_counts=segment_counts,
            resolution_hz=self.sample_rate_hz / self.segment_samples,
            duration_s=sum(durations_s),
            start_s=window.time_s - sum(durations_s),
            end_s=window.time_s,
            rpm=sum(speed.rpm or 0.0 for speed in speeds) / len(speeds),
            min_rpm=min(speed.lowest_rpm or 0.0 for speed in speeds),
            max_rpm=max(speed.highest_rpm or 0.0 for speed in speeds),
        )
        self.block = (
            merge_spectra([self.block, addition], cospectrum_sum) if self.block else addition
        )

    def _close_block(self, block: SpectrumSum) -> DwellSpectra:
        """Return `block` with the dwell's earlier blocks, as far back as the horizon."""
        blocks, is_first = [*self.earlier_blocks, block][-_MAX_BLOCKS:], not self.earlier_blocks
        while sum(later.duration_s for later in blocks[1:]) >= _HORIZON_S:
            del blocks[0]
        self.block, self.earlier_blocks = None, blocks
        return DwellSpectra(self.channels, blocks, is_first)
