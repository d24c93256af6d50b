"""Numbers a tach's edges by revolution, despite bounce, glitches and missed pulses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shm_daemon.records.arrays import Array

_MAX_MISSED_PULSES = 8
"""The longest run of missed pulses across which the numbering is reliable."""
_UNIFORM_TOLERANCE_SAMPLES, _UNIFORM_TOLERANCE_FRACTION = 1.1, 0.02
"""If consecutive intervals differ by no more than the sum of these, every edge is a pulse."""

_BOUNCE_FRACTION = 0.1
"""An interval below this fraction of the local period is contact bounce."""
_BOUNCE_QUANTILE, _BOUNCE_HALF_WIDTH = 0.75, 3
"""The running quantile that gives that period, although every second interval may be a bounce."""
_MIN_MEDIAN_HALF_WIDTH, _MAX_MEDIAN_HALF_WIDTH = 2, 10
_INTERVALS_PER_HALF_WIDTH = 6
"""The running median of the intervals widens by one on each side for this many intervals."""
_SPARSE_QUANTILE = 0.2
"""The running quantile that is still one period when more than half of the pulses are missed."""

_REGULAR_TOLERANCE_SAMPLES, _REGULAR_TOLERANCE_FRACTION = 1, 0.1
"""An interval is regular if it differs from the local period by no more than the sum of these."""
_MIN_REGULAR_FRACTION = 0.55
"""Of all intervals, in a pulse train."""
_MIN_SPARSE_REGULAR_FRACTION, _MIN_MULTIPLE_FRACTION = 0.3, 0.8
"""The first suffices if the second fraction of the intervals are multiples of the period."""
_SHORT_PERIOD_SAMPLES, _MIN_SHORT_REGULAR_FRACTION = 12, 0.8
"""Noise triggers every few samples, and is then often regular by chance, so more is required."""

_TIMING_TOLERANCE_SAMPLES = 1.2
"""The error of an interval that the quantisation of its two edges can cause, with a margin."""
_MAX_TIMING_ERROR_FRACTION = 0.3
"""Of the period: the largest further error of an interval between true pulses."""
_JITTER_QUANTILE, _JITTER_FACTOR, _MIN_JITTER_INTERVALS = 0.3, 6, 9
"""With enough intervals, that error is limited to a multiple of a quantile of their changes."""
_SMOOTH_CHANGE_FRACTION = 0.04
"""An interval within this fraction of a neighbour belongs to a speed ramp, and is not limited."""

_MAX_MISSED_FRACTION = 0.6
"""With more of the pulses missed, their numbering is ambiguous."""
_MAX_GLITCH_FRACTION = 0.25
"""Of the edges. With more, the discarded ones may be the true pulses."""
_MAX_PERIOD_STEP, _MIN_TREND_STEP_COUNT = 1.15, 3
"""The period changes by more than this factor in one interval only at low speed, and then as part
of a trend of at least this many changes."""
_PHASE_STEP_FRACTION = 0.02
"""Of the period: the least by which one interval must differ from both neighbours to be a step."""
_PATTERN_LENGTHS = (2, 3, 4, 5, 6)
"""In pulses: the cycles in which several marks on the shaft would repeat."""
_MIN_PATTERN_FRACTION, _MIN_PATTERN_Z_SCORE = 0.005, 6.0
"""A pattern's range exceeds the timing error by this fraction of the period, and is significant."""
_MAX_VACANCY_PROBABILITY = 1e-3
"""Pulses that are missed at random leave a position of the cycle empty more often than this."""

_COAST_INTERVAL_COUNT, _MIN_COAST_GROWTH = 6, 1.03
"""Just before standstill, each of this many intervals exceeds the previous one by this factor."""


class Pulses(NamedTuple):
    """The tach pulses that were detected."""

    times: Array
    """[pulse]: the leading edges, in samples."""
    numbers: Array
    """[pulse]: sequence numbers from 0, which skip the missed pulses."""

    @property
    def periods(self) -> Array:
        """[pulse - 1]: the samples per pulse between each pulse and the next."""
        periods: Array = np.diff(self.times) / np.diff(self.numbers)
        return periods

    @property
    def mean_period(self) -> float:
        return float((self.times[-1] - self.times[0]) / (self.numbers[-1] - self.numbers[0]))


def number_pulses(edges: Array, *, is_keyphasor: bool) -> Pulses | None:
    """Discard bounces and glitches from the times `edges`, and number the remaining pulses.

    Return None if the edges are not a regular pulse train. If the tach `is_keyphasor`, they must
    also come from one mark; the teeth of a wheel may be unevenly spaced.
    """
    intervals = np.diff(edges)
    if len(edges) < 3 or _is_smooth(intervals):
        pulses = Pulses(edges, np.arange(len(edges), dtype=float))
        return None if is_keyphasor and _has_several_marks(pulses) else pulses

    periods = _compute_running_quantile(intervals, _BOUNCE_QUANTILE, _BOUNCE_HALF_WIDTH)
    edges = edges[np.append(True, intervals >= _BOUNCE_FRACTION * periods)]
    if len(edges) < 2:
        return None
    for periods in _estimate_periods(np.diff(edges)):
        candidate = _assign_numbers(edges, periods)
        if candidate is None or _has_period_step(candidate, len(edges)):
            continue
        if not (is_keyphasor and (_has_phase_step(candidate) or _has_several_marks(candidate))):
            return candidate
    return None


def _is_smooth(intervals: Array) -> bool:
    """Return whether each interval is like the last, or continues a steep ramp.

    A running median would flatten the peak of the intervals where a run-down turns into a run-up.
    """
    changes = np.diff(intervals)
    tolerance = _UNIFORM_TOLERANCE_SAMPLES + _UNIFORM_TOLERANCE_FRACTION * intervals[1:]
    if (is_uniform := np.abs(changes) <= tolerance).all():
        return True
    trends = _number_runs(np.sign(changes))
    is_ramp = np.bincount(trends)[trends] > _MIN_TREND_STEP_COUNT
    is_ramp &= np.abs(changes) < (_MAX_PERIOD_STEP - 1) * intervals[1:]
    return bool(np.all(is_uniform | is_ramp))


def _number_runs(values: Array) -> Array:
    """Return the number from 0 of the run of equal `values` that each is in."""
    return np.cumsum(np.diff(values, prepend=values[0]) != 0)


def _estimate_periods(intervals: Array) -> Iterator[Array]:
    """Yield estimates of the local period [interval]: for few missed pulses, then for many."""
    half_width = _MIN_MEDIAN_HALF_WIDTH + len(intervals) // _INTERVALS_PER_HALF_WIDTH
    half_width = min(half_width, _MAX_MEDIAN_HALF_WIDTH)
    yield _compute_running_quantile(intervals, 0.5, half_width)
    min_intervals = _compute_running_quantile(intervals, _SPARSE_QUANTILE, 2 * half_width)
    single_periods = intervals / _count_periods(intervals, min_intervals)
    yield _compute_running_quantile(single_periods, 0.5, half_width)


def _count_periods(intervals: Array, periods: Array) -> Array:
    """Return the nearest positive number of `periods` in each of the `intervals`."""
    return np.asarray(np.maximum(np.rint(intervals / periods), 1))


def _assign_numbers(edges: Array, periods: Array) -> Pulses | None:
    """Number the `edges` that fit the local `periods` [edge - 1]; return None if too few do."""
    intervals = np.diff(edges)
    if not _is_pulse_train(intervals, periods):
        return None
    indices = np.flatnonzero(~_detect_glitches(intervals, periods))
    if len(indices) < 2:
        return None
    increments = np.rint(np.diff(edges[indices]) / periods[indices[:-1]])
    is_distinct = np.append(True, increments > 0)
    pulse_count = np.count_nonzero(is_distinct)
    if pulse_count < max((1 - _MAX_GLITCH_FRACTION) * len(edges), 2):
        return None
    if (
        increments.max() > _MAX_MISSED_PULSES + 1
        or pulse_count < (1 - _MAX_MISSED_FRACTION) * increments.sum()
    ):
        return None
    return Pulses(edges[indices][is_distinct], np.append(0.0, np.cumsum(increments))[is_distinct])


def _is_pulse_train(intervals: Array, periods: Array) -> bool:
    """Return whether enough `intervals` match their local `periods` to rule out noise."""
    tolerance = _REGULAR_TOLERANCE_FRACTION * periods + _REGULAR_TOLERANCE_SAMPLES
    is_regular = np.abs(intervals - periods) <= tolerance
    is_multiple = np.abs(intervals - _count_periods(intervals, periods) * periods) <= tolerance
    is_short = periods < _SHORT_PERIOD_SAMPLES
    is_sparse = is_multiple.mean() >= _MIN_MULTIPLE_FRACTION
    return bool(
        is_regular.mean() >= (_MIN_SPARSE_REGULAR_FRACTION if is_sparse else _MIN_REGULAR_FRACTION)
        and is_regular[is_short].sum() >= _MIN_SHORT_REGULAR_FRACTION * is_short.sum()
    )


def _has_period_step(pulses: Pulses, edge_count: int) -> bool:
    """Return whether the period changes faster than a shaft's speed can.

    If `pulses` are not simply the `edge_count` edges, they may be misnumbered, so a large change is
    accepted only as the shaft starts or stops.
    """
    steps = np.diff(np.log(pulses.periods))
    is_resolved = np.abs(np.diff(pulses.periods)) > 2 * _TIMING_TOLERANCE_SAMPLES
    is_large = is_resolved & (np.abs(steps) > np.log(_MAX_PERIOD_STEP))
    if not is_large.any():
        return False
    directions = np.sign(steps) * (np.abs(steps) > np.log(_MIN_COAST_GROWTH))
    trends = _number_runs(directions)
    is_plausible = np.bincount(trends)[trends] >= min(_MIN_TREND_STEP_COUNT, len(steps))
    if not len(pulses.times) == edge_count == pulses.numbers[-1] + 1:
        is_plausible &= trends == np.where(steps > 0, trends[-1], 0)
    return bool(np.any(is_large & ~is_plausible))


def _has_phase_step(pulses: Pulses) -> bool:
    """Return whether one interval differs from both neighbours, as when the reference changes."""
    periods = pulses.periods
    if len(periods) < _MIN_JITTER_INTERVALS:
        return False
    before, after = periods[1:-1] - periods[:-2], periods[1:-1] - periods[2:]
    excess = np.minimum(np.abs(before), np.abs(after)) * (before * after > 0)
    jitter = np.median(np.abs(periods[2:] - periods[:-2]))
    tolerance = _PHASE_STEP_FRACTION * periods[1:-1] + 2 * _TIMING_TOLERANCE_SAMPLES
    return bool(np.any(excess > np.maximum(tolerance, 2 * _JITTER_FACTOR * jitter)))


def _has_several_marks(pulses: Pulses) -> bool:
    """Return whether the missed pulses, or the intervals, repeat in a cycle of a few pulses."""
    if len(pulses.times) < 3:
        return False
    numbers = pulses.numbers.astype(int)
    missed_fraction = 1 - len(numbers) / (numbers[-1] + 1)
    for length in _PATTERN_LENGTHS if missed_fraction else ():
        is_significant = missed_fraction ** (numbers[-1] / length) < _MAX_VACANCY_PROBABILITY
        if is_significant and not np.bincount(numbers % length, minlength=length).all():
            return True
    return has_repeating_pattern(pulses.periods, numbers[:-1], pulses.mean_period)


def has_repeating_pattern(durations: Array, numbers: Array, period: float) -> bool:
    """Return whether `durations` [pulse] depend on the pulses' `numbers` modulo a small integer.

    `durations` and the mean `period` are in samples. Differencing removes the trend of a ramp.
    """
    is_consecutive = np.diff(numbers) == 1
    changes, numbers = np.diff(durations)[is_consecutive], numbers[1:][is_consecutive].astype(int)
    min_range = 2 * _UNIFORM_TOLERANCE_SAMPLES + _MIN_PATTERN_FRACTION * period
    if not len(changes) or np.ptp(changes) < min_range:
        return False
    for length in _PATTERN_LENGTHS:
        positions = numbers % length
        counts = np.bincount(positions, minlength=length)
        if counts.min() < 2:
            break
        means = np.bincount(positions, changes) / counts
        variance = np.sum((changes - means[positions]) ** 2) / (len(changes) - length)
        standard_error = 2 * np.sqrt(variance / counts.min())
        if np.ptp(means) > max(min_range, _MIN_PATTERN_Z_SCORE * standard_error):
            return True
    return False


def _detect_glitches(intervals: Array, periods: Array) -> Array:
    """Return a mask [edge] of the edges with no adjacent interval near a multiple of its period."""
    errors = np.abs(intervals - _count_periods(intervals, periods) * periods)
    tolerance = _MAX_TIMING_ERROR_FRACTION * periods
    if len(intervals) >= _MIN_JITTER_INTERVALS:
        changes = np.abs(np.diff(intervals, prepend=np.inf, append=np.inf))
        jitter_tolerance = _JITTER_FACTOR * np.quantile(changes, _JITTER_QUANTILE)
        is_smooth = np.minimum(changes[:-1], changes[1:]) < _SMOOTH_CHANGE_FRACTION * periods
        tolerance = np.where(is_smooth, tolerance, np.minimum(jitter_tolerance, tolerance))
    is_irregular = errors > _TIMING_TOLERANCE_SAMPLES + tolerance
    return np.asarray(np.append(is_irregular, True) & np.append(True, is_irregular))


def is_coasting_to_stop(intervals: Array) -> bool:
    """Return whether the last `intervals` grow as they do just before standstill."""
    last = intervals[-_COAST_INTERVAL_COUNT:]
    return len(last) > 2 and bool(np.all(last[1:] > _MIN_COAST_GROWTH * last[:-1]))


def _compute_running_quantile(intervals: Array, quantile: float, half_width: int) -> Array:
    """Return the `quantile` of the intervals within `half_width` of each one.

    Each end is mirrored, so that a missed pulse is an outlier there too, or extended if the shaft
    starts or stops there. `scipy.ndimage` has no separate mode for each end, and is slow to import.
    """
    padded = np.pad(intervals, half_width, mode="reflect")
    if is_coasting_to_stop(intervals[::-1]):
        padded[:half_width] = intervals[0]
    if is_coasting_to_stop(intervals):
        padded[-half_width:] = intervals[-1]
    ranked = np.sort(sliding_window_view(padded, 2 * half_width + 1), axis=1)
    return ranked[:, round(2 * half_width * quantile)]
