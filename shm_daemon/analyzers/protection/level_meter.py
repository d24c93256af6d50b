"""Sliding RMS, peak and sudden rises of a source's channels, measured block by block.

Samples are reduced to frames of about 1/64 s. Non-finite samples and flat frames are skipped, so
the levels are those of the most recent valid samples, across gaps and faults.

Vibration swings to both sides of the mean. A frame that departs to one side alone holds a spike
or a step to the rail, so it counts with its predecessors' variance and has no peak.
"""

import math
from enum import IntEnum

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.protection.frame_statistics import (
    MAX_DEVIATION,
    centre_frame,
    copy_samples,
    count_rail_samples,
)
from shm_daemon.common.jit import jit_interpretable, jit_interpretable_helper
from shm_daemon.dsp.fft.deinterleave import concatenate_samples
from shm_daemon.records.arrays import Array

FRAMES_PER_S = 64
MIN_FRAME_SAMPLES = 8
MIN_HISTORY_FRAMES = 32
"""Half a second: the least that a rise is compared with."""
RECENT_FRAMES = 16
"""Searched for the opposite swing. A quarter of a second holds it for vibration above 2 Hz."""
MAX_ASYMMETRY = 2.0
"""A swing of more than this many times the opposite one is one-sided. An impact that rings with a
damping ratio of up to 20% stays below it."""
ONSET_FRAMES = 5
"""A rise is the median of so many frames, so an event within two frames is none."""
MIN_ONSET_RATIO = 5.0
"""The smallest rise in RMS that is reported: 14 dB."""
SUSPECTED_ONSET_RATIO = 2.0
"""A frame with this many times the RMS of the earlier ones may be the first of a rise."""
RAIL_TOLERANCE = 0.01
"""A sample within this fraction of the frame's range from its extreme is at the rail."""
MIN_CLIPPED_FRACTION, MAX_CLIPPED_FRACTION = 0.25, 0.95
"""An unclipped sine has 13% of its samples at the rails. The maximum bounds the correction."""


class Level(IntEnum):
    """The columns of `LevelMeter.levels`: the maxima since the last call, in received units."""

    RMS = 0
    PEAK = 1
    DECLIPPED_RMS = 2
    """The RMS of a sine that would be clipped as the signal is; `RMS` if it is not clipped."""
    RISE = 3
    """Three columns: the RMS and declipped RMS of the last frames, and the RMS before them."""
    ABRUPT_RISE = 6
    """The same, but compared with the two frames just before them if those are higher."""
    COUNT = 9


# Rows of a channel's frame history. An energy is the mean square about the centre. The mean and
# the extremes are on a scale that follows the signal, except through a step in its offset.
_VARIANCE, _MEAN, _MEAN_SQUARED, _DECLIPPED_ENERGY = range(4)
_SUMMED_ROWS = 4
_ENERGY, _RAW_VARIANCE, _MAXIMUM, _MINIMUM, _HISTORY_ROWS = range(4, 9)
# A channel's registers. The first are the sums of the first rows of its history. The centre is a
# running mean of the signal; the scaled centre is the same on the history's scale.
_CENTRE, _SCALED_CENTRE, _FRAME_COUNT, _IDLE_COUNT = range(4, 8)
_ONE_SIDED_COUNT, _ONE_SIDED_OFFSET, _IS_RISING, _REGISTERS = range(8, 12)


class LevelMeterState(Struct):
    frame_samples: int
    history: Array
    """[channel, row, frame]: a ring buffer that spans one window."""
    registers: Array
    """[channel, register]"""
    carry: Array
    """[channel, sample]: one frame, whose first `carry_samples` are left from earlier blocks."""
    carry_samples: int = 0
    pending: list[Array] = []
    """[channel, sample] each: the blocks since then, until they complete the frame."""
    pending_samples: int = 0

    @classmethod
    def create(cls, channel_count: int, rate_hz: float, window_samples: int) -> LevelMeterState:
        target_samples = min(rate_hz / FRAMES_PER_S, window_samples / MIN_HISTORY_FRAMES)
        frame_samples = max(2 ** round(math.log2(target_samples)), MIN_FRAME_SAMPLES)
        frame_count = max(round(window_samples / frame_samples), MIN_HISTORY_FRAMES)
        history = np.zeros((channel_count, _HISTORY_ROWS, frame_count))
        carry = np.zeros((channel_count, frame_samples), np.float32)
        return cls(int(frame_samples), history, np.zeros((channel_count, _REGISTERS)), carry)


class LevelMeter:
    """Measures the channels of one source. Its results do not depend on the block length."""

    def __init__(self, state: LevelMeterState) -> None:
        self.state = state
        channel_count = len(state.history)
        self.levels = np.zeros((channel_count, Level.COUNT))
        """[channel, `Level`]"""
        self.thresholds = np.full((channel_count, Level.RISE), np.inf)
        """[channel, `Level`]: `measure` returns True above any of them, and at any rise."""
        self.samples = np.empty((channel_count, 0), np.float32)
        """[channel, sample]: the new ones that `measure` took last."""
        self.is_suspect = np.empty((channel_count, 0), bool)
        """[channel, frame] that they completed: whether it was one-sided, flat or not finite."""
        self._scratch = np.empty(state.frame_samples, np.float32)

    @property
    def is_live(self) -> Array:
        """[channel]: whether it has had a finite, varying signal within the recent frames."""
        return np.asarray(self.state.registers[:, _IDLE_COUNT] < RECENT_FRAMES)

    @property
    def is_rising(self) -> list[float]:
        """[channel]: 1 if its last frame may be the first of a rise, and otherwise 0."""
        return list(self.state.registers[:, _IS_RISING].tolist())

    @property
    def fill_fraction(self) -> Array:
        """[channel]: how much of the window is measured. The rest counts as zero in the RMS."""
        frame_counts = np.maximum(self.state.registers[:, _FRAME_COUNT], 1)
        return np.asarray(np.minimum(frame_counts / self.state.history.shape[2], 1))

    def append(self, samples: Array) -> bool:
        """Buffer `samples` [channel, sample]; return whether a frame is complete."""
        state = self.state
        state.pending.append(samples)
        state.pending_samples += samples.shape[1]
        return bool(state.carry_samples + state.pending_samples >= state.frame_samples)

    def pad_frame(self) -> None:
        """Complete the last frame with NaN, so that `measure` includes its samples."""
        count = self.state.frame_samples - self.state.carry_samples - self.state.pending_samples
        self.append(np.full((len(self.levels), count), np.nan, np.float32))

    def measure_partial_window(self) -> None:
        """Set the RMS `levels` of the live channels from as many frames as each has."""
        registers, counts = self.state.registers, self.fill_fraction * self.state.history.shape[2]
        means = registers[:, :_SUMMED_ROWS].T / counts * self.is_live
        variance = means[_VARIANCE] + means[_MEAN_SQUARED] - means[_MEAN] ** 2
        self.levels[:, Level.RMS] = np.sqrt(np.maximum(variance, 0))
        self.levels[:, Level.DECLIPPED_RMS] = np.sqrt(np.maximum(means[_DECLIPPED_ENERGY], 0))

    def measure(self) -> bool:
        """Update `levels` from the complete frames; return whether any needs evaluating."""
        state, channel_count = self.state, len(self.levels)
        samples, carry_samples = state.pending[0], state.carry_samples
        if len(state.pending) > 1 or samples.dtype != np.float32 or not samples.flags.c_contiguous:
            samples = np.empty((channel_count, state.pending_samples), np.float32)
            concatenate_samples(state.pending, samples)
        if samples.flags.writeable:  # or the kernel would be compiled for each kind of array
            samples = samples.view()
            samples.flags.writeable = False
        frame_count, state.carry_samples = divmod(
            carry_samples + state.pending_samples, state.frame_samples
        )
        state.pending, state.pending_samples = [], 0
        self.samples, self.is_suspect = samples, np.empty((channel_count, frame_count), bool)
        needs_evaluation: bool = _measure_channels(
            samples,
            state.carry,
            carry_samples,
            state.history,
            state.registers,
            self._scratch,
            self.thresholds,
            self.levels,
            self.is_suspect,
        )
        return needs_evaluation


@jit_interpretable
def _measure_channels(
    samples: Array,
    carry: Array,
    carry_samples: int,
    history: Array,
    registers: Array,
    scratch: Array,
    thresholds: Array,
    levels: Array,
    is_suspect: Array,
) -> bool:
    """Add each channel's frames to its history."""
    length, needs_evaluation = len(scratch), False
    for channel in range(len(samples)):
        ring, register, level = history[channel], registers[channel], levels[channel]
        for column in range(len(level)):
            level[column] = 0.0
        start = -carry_samples
        for frame in range(is_suspect.shape[1]):
            carried_count = max(-start, 0)
            copy_samples(carry[channel][:carried_count], scratch)
            copy_samples(
                samples[channel][start + carried_count : start + length], scratch[carried_count:]
            )
            is_suspect[channel, frame] = not _add_frame(scratch, ring, register, level)
            start += length
        copy_samples(samples[channel][start:], carry[channel])
        needs_evaluation |= level[Level.RISE.value] > 0
        for column in range(thresholds.shape[1]):
            needs_evaluation |= level[column] > thresholds[channel, column]
    return needs_evaluation


@jit_interpretable_helper
def _add_frame(
    deviations: Array,
    ring: Array,
    register: Array,
    level: Array,
) -> bool:
    """Add one frame to `ring`, and raise `level`. Return whether it is finite and two-sided.

    `deviations` holds the frame's samples, and is overwritten with their deviations.
    """
    count, capacity = int(register[_FRAME_COUNT]), ring.shape[1]
    if count == 0:
        for sample in deviations:
            if abs(sample) < MAX_DEVIATION:
                register[_CENTRE] = sample
    centre, scaled_centre = np.float32(register[_CENTRE]), register[_SCALED_CENTRE]
    total, squares, valid_count, swing_up, swing_down, is_flat = centre_frame(deviations, centre)
    if is_flat:
        register[_IDLE_COUNT] += 1
        register[_IS_RISING] = 0
        return False
    register[_IDLE_COUNT] = 0

    offset = total / valid_count
    raw_variance = max(squares / valid_count - offset**2, 0.0)
    slot, recent_up, recent_down = count % capacity, swing_up, swing_down
    for age in range(1, min(count + 1, RECENT_FRAMES)):
        recent_up = max(recent_up, ring[_MAXIMUM, slot - age] - scaled_centre)
        recent_down = max(recent_down, scaled_centre - ring[_MINIMUM, slot - age])
    is_one_sided = swing_up > MAX_ASYMMETRY * recent_down or swing_down > MAX_ASYMMETRY * recent_up
    variance, declipped_energy = raw_variance, 0.0
    if is_one_sided:
        variance = min(variance, ring[_RAW_VARIANCE, slot - 1], ring[_RAW_VARIANCE, slot - 2])
        offset = (total - swing_up + swing_down) / max(valid_count - 2, 1.0)  # trimmed
    else:
        peak = min(max(swing_up, swing_down), (recent_up + recent_down) / 2)  # whatever the centre
        level[Level.PEAK.value] = max(level[Level.PEAK.value], peak)
        declipped_energy = _declip_energy(deviations, swing_up, swing_down, variance)
    ring[_MAXIMUM, slot], ring[_MINIMUM, slot] = (
        scaled_centre + swing_up,
        scaled_centre - swing_down,
    )
    if is_one_sided and count >= RECENT_FRAMES:  # before that, the centre itself is uncertain
        _follow_offset_step(ring, register, offset)
        offset = 0.0
    else:
        register[_ONE_SIDED_COUNT] = register[_ONE_SIDED_OFFSET] = 0.0
        register[_CENTRE] += offset / min(count + 1, capacity)
        register[_SCALED_CENTRE] += offset / min(count + 1, capacity)

    for row in range(_SUMMED_ROWS):
        register[row] -= ring[row, slot]
    energy = variance + (offset**2 if count >= RECENT_FRAMES else 0.0)
    ring[_VARIANCE, slot], ring[_RAW_VARIANCE, slot] = variance, raw_variance
    ring[_MEAN, slot], ring[_MEAN_SQUARED, slot] = (
        scaled_centre + offset,
        (scaled_centre + offset) ** 2,
    )
    ring[_ENERGY, slot], ring[_DECLIPPED_ENERGY, slot] = energy, max(energy, declipped_energy)
    for row in range(_SUMMED_ROWS):
        register[row] += ring[row, slot]
    if slot == capacity - 1:
        _renew_sums(ring, register)
    register[_FRAME_COUNT] = count + 1

    filled = min(count + 1, capacity)
    squares_sum = register[_VARIANCE] + register[_MEAN_SQUARED] - register[_MEAN] ** 2 / filled
    for column, energy_sum in (
        (Level.RMS.value, squares_sum),
        (Level.DECLIPPED_RMS.value, register[_DECLIPPED_ENERGY]),
    ):
        level[column] = max(level[column], math.sqrt(max(energy_sum, 0.0) / capacity))
    if filled >= MIN_HISTORY_FRAMES:
        _measure_rise(ring, slot, register, filled, level)
    return not is_one_sided and valid_count == len(deviations)


@jit_interpretable_helper
def _declip_energy(deviations: Array, swing_up: float, swing_down: float, variance: float) -> float:
    """Return the mean square of the sine that would be clipped as this frame is, or else 0.

    A sine of amplitude A is beyond a rail R for the fraction p = 2/π · arccos(R/A) of the time.
    """
    rail = (swing_up + swing_down) / 2
    if variance < MIN_CLIPPED_FRACTION * rail**2:
        return 0.0
    margin = 2 * rail * RAIL_TOLERANCE
    upper, lower = np.float32(swing_up - margin), np.float32(margin - swing_down)
    upper_count, lower_count = count_rail_samples(deviations, upper, lower)
    fraction = (upper_count + lower_count - 2) / (len(deviations) - 2)  # two are always extreme
    if fraction < MIN_CLIPPED_FRACTION or min(upper_count, lower_count) < 2:
        return 0.0
    return (rail / math.cos(math.pi / 2 * min(fraction, MAX_CLIPPED_FRACTION))) ** 2 / 2


@jit_interpretable_helper
def _follow_offset_step(ring: Array, register: Array, offset: float) -> None:
    """Move the centre once all recent frames are one-sided, so that a step adds no variance."""
    register[_ONE_SIDED_COUNT] += 1
    register[_ONE_SIDED_OFFSET] += offset
    if register[_ONE_SIDED_COUNT] == RECENT_FRAMES:
        register[_CENTRE] += register[_ONE_SIDED_OFFSET] / RECENT_FRAMES
        register[_ONE_SIDED_COUNT] = register[_ONE_SIDED_OFFSET] = 0.0
        for slot in range(ring.shape[1]):  # or the step back would be their opposite swing
            ring[_MAXIMUM, slot] = ring[_MINIMUM, slot] = register[_SCALED_CENTRE]


@jit_interpretable_helper
def _renew_sums(ring: Array, register: Array) -> None:
    """Recompute the running sums, which keep the rounding error of the largest value they held."""
    for slot in range(ring.shape[1]):
        for row in (_MEAN, _MAXIMUM, _MINIMUM):
            ring[row, slot] -= register[_SCALED_CENTRE]
        ring[_MEAN_SQUARED, slot] = ring[_MEAN, slot] ** 2
    register[_SCALED_CENTRE] = 0.0
    for row in range(_SUMMED_ROWS):
        register[row] = 0.0
        for value in ring[row]:
            register[row] += value


@jit_interpretable_helper
def _measure_rise(ring: Array, slot: int, register: Array, filled: int, level: Array) -> None:
    """Compare the frames that end at `slot` with the earlier ones, and keep the greatest rises."""
    declipped, energy_sum = ring[_DECLIPPED_ENERGY], register[_DECLIPPED_ENERGY]
    for age in range(ONSET_FRAMES):
        energy_sum -= declipped[slot - age]
    reference = math.sqrt(max(energy_sum, 0.0) / (filled - ONSET_FRAMES))
    register[_IS_RISING] = declipped[slot] > (SUSPECTED_ONSET_RATIO * reference) ** 2
    if not declipped[slot] > (MIN_ONSET_RATIO * reference) ** 2 > 0:
        return
    rms = math.sqrt(_find_onset_median(ring[_ENERGY], slot))
    declipped_rms = math.sqrt(_find_onset_median(declipped, slot))
    preceding = (declipped[slot - ONSET_FRAMES] + declipped[slot - ONSET_FRAMES - 1]) / 2
    for first, before in (
        (Level.RISE.value, reference),
        (Level.ABRUPT_RISE.value, max(reference, math.sqrt(preceding))),
    ):
        is_greatest = declipped_rms * level[first + 2] >= level[first + 1] * before
        if declipped_rms > MIN_ONSET_RATIO * before and is_greatest:
            level[first], level[first + 1], level[first + 2] = rms, declipped_rms, before


@jit_interpretable_helper
def _find_onset_median(energies: Array, slot: int) -> float:
    """Return the median of the `ONSET_FRAMES` values that end at `slot`."""
    median = 0.0
    for age in range(ONSET_FRAMES):
        rank = 0
        for other in range(ONSET_FRAMES):
            rank += energies[slot - other] >= energies[slot - age]
        if rank > ONSET_FRAMES // 2:
            median = max(median, energies[slot - age])
    return median
