"""How far a window's levels have risen above the healthy ones at its speed.

There are four levels: the overall RMS, the power in bands of a sixth of an octave, the height of
tones, and the prominence of lines in the envelope spectrum. No nuisance is removed from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.detection.speed_map import MAX_SPEED_EXTRAPOLATION, SpeedMap
from shm_daemon.analyzers.detection.training_windows import TrainingWindow
from shm_daemon.dsp.envelope import ENVELOPE_BANDWIDTH, PASSBAND, get_envelope_edges_hz
from shm_daemon.dsp.frequency_bands import RELATIVE_BANDWIDTH, FrequencyBands, make_frequency_bands
from shm_daemon.dsp.order_lines import OrderLines, compute_relative_sweep
from shm_daemon.records.arrays import F32, Array
from shm_daemon.records.signals import Speed

UPPER_QUANTILE = 0.9
"""Of the training windows: the healthy level, which a few outliers cannot raise."""
WIDE_BAND_RATIO = 2 ** (1 / 6)
"""A sixth of an octave (IEC 61260), or 12%."""
FREQUENCY_TOLERANCE = MAX_SPEED_EXTRAPOLATION
"""Relative. A healthy tone or resonance may move so far, with the speed, without being new."""


class Levels(Struct, frozen=True):
    """Levels, or their rises, in log units of power. Each is [channel, feature]."""

    overall: Array
    """One feature: the mean square within the compared range, with the order lines."""
    wide_bands: Array
    """Without the order lines, as `tones` is."""
    tones: Array
    """By band."""
    envelope: Array
    """By envelope band. NaN where it is unknown."""

    def get_arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.overall, self.wide_bands, self.tones, self.envelope

    def subtract(self, other: Levels) -> Levels:
        return Levels(*map(np.subtract, self.get_arrays(), other.get_arrays(), strict=True))

    def select_rows(self, rows: Array | slice) -> Levels:
        return Levels(*(values[rows] for values in self.get_arrays()))


class LevelBin(Struct, frozen=True):
    """What one speed bin's mean spectrum lacks: its order lines and its envelope spectrum."""

    line_power: Array
    """[channel]: the median of the power in the masked bands, in PSD units times bins."""
    envelope: Array
    """[channel, envelope band]: the upper quantile of the prominence; NaN if it was not stored."""


@dataclass(frozen=True)
class LevelMeter:
    """Measures the levels of spectra at one speed."""

    bands: FrequencyBands
    in_range_mask: Array
    compared_mask: Array

    def measure_levels(self, log_psd: Array, psd: Array, envelope: Array) -> Levels:
        """Return the levels of a window's `log_psd` and `psd` [channel, band], and `envelope`."""
        bin_counts = self.bands.bin_counts
        membership, _ = _make_wide_band_matrices(*_get_key(self.bands))
        overall = psd @ (bin_counts * self.in_range_mask)
        wide_bands = (psd * (bin_counts * self.compared_mask)) @ membership
        return Levels(
            _compute_log_power(overall[:, None]), _compute_log_power(wide_bands), log_psd, envelope
        )

    def predict_levels(
        self, log_psd: Array, psd: Array, line_power: Array, envelope: Array
    ) -> Levels:
        """Return the healthy levels from the predicted spectrum, which has no order lines.

        Bands and tones are widened by `FREQUENCY_TOLERANCE`.
        """
        power = psd * (self.bands.bin_counts * self.compared_mask)
        _, widened = _make_wide_band_matrices(*_get_key(self.bands))
        tones = _compute_running_max(log_psd, round(FREQUENCY_TOLERANCE / RELATIVE_BANDWIDTH))
        return Levels(
            overall=_compute_log_power(power.sum(axis=1) + line_power)[:, None],
            wide_bands=_compute_log_power(power @ widened),
            tones=np.where(self.compared_mask, tones, np.inf),
            envelope=envelope,
        )


class LevelModel(Struct, frozen=True):
    """The order lines' power and the envelope spectrum of a channel group, over speed."""

    level_bins: list[LevelBin]
    """One for each bin of the speed map."""

    @property
    def has_envelope(self) -> bool:
        return all(np.isfinite(level_bin.envelope).any() for level_bin in self.level_bins)

    def predict_line_power(
        self,
        speed_map: SpeedMap,
        bands: FrequencyBands,
        order_lines: OrderLines,
        log_psd: Array,
        rpm: float,
    ) -> Array:
        """Return the greater line power [channel] of the bins around `rpm`.

        A line that lies on a resonance at `rpm`, and did not in a bin, is amplified by as much as
        `log_psd`, the predicted spectrum, is there.
        """

        def get_levels_at_lines(levels: Array, line_rpm: float) -> Array:
            indices = bands.convert_to_indices(order_lines.orders * line_rpm / 60)
            return np.asarray(levels[:, np.rint(indices).astype(int)])

        powers = []
        for index in speed_map.find_adjacent_bins(rpm):
            speed_bin = speed_map.speed_bins[index]
            rise = get_levels_at_lines(log_psd, rpm)
            rise -= get_levels_at_lines(speed_bin.log_psd, speed_bin.rpm)
            powers.append(self.level_bins[index].line_power * np.exp(rise.max(axis=1, initial=0)))
        return np.asarray(np.max(powers, axis=0))

    def predict_envelope(
        self, speed_map: SpeedMap, bands: FrequencyBands, order_lines: OrderLines, speed: Speed
    ) -> Array:
        """Return the healthy prominence [channel, envelope band], infinite where it is masked.

        A line may follow the speed or keep its frequency, so each bin's lines are widened over the
        ratio of the speeds. Order lines in the passband beat, so the beats are masked.
        """
        rpm, envelopes = speed.rpm or 0.0, []
        tolerance = FREQUENCY_TOLERANCE + compute_relative_sweep(speed) / 2
        for index in speed_map.find_adjacent_bins(rpm):
            distance = abs(np.log(rpm / speed_map.speed_bins[index].rpm)) if rpm else 0.0
            radius = round((tolerance + distance) / ENVELOPE_BANDWIDTH)
            envelopes.append(_compute_running_max(self.level_bins[index].envelope, radius))
        envelope = np.max(envelopes, axis=0)
        bin_count, resolution_hz = _get_key(bands)
        sample_rate_hz = 2 * (bin_count - 1) * resolution_hz
        low, high = np.array(PASSBAND) * sample_rate_hz
        lines_hz = order_lines.orders * rpm / 60
        lines_hz = lines_hz[(lines_hz > low / 2) & (lines_hz < high + low / 2)]  # with the skirts
        if len(lines_hz) > 1 and envelope.size:
            edges_hz = get_envelope_edges_hz(bin_count, sample_rate_hz)
            beats_hz = np.unique(np.abs(lines_hz[:, None] - lines_hz))[1:]
            # The envelope is sampled at the passband's width, so faster beats are aliased.
            aliases_hz = np.abs(beats_hz - (high - low) * np.rint(beats_hz / (high - low)))
            margins_hz = tolerance * beats_hz + resolution_hz
            is_masked = (edges_hz[1:, None] > aliases_hz - margins_hz) & (
                edges_hz[:-1, None] < aliases_hz + margins_hz
            )
            envelope[:, is_masked.any(axis=1)] = np.inf
        return np.asarray(envelope)


def fit_level_model(
    bands: FrequencyBands,
    order_lines: OrderLines,
    channels: tuple[str, ...],
    binned_windows: Sequence[Sequence[TrainingWindow]],
) -> LevelModel:
    """Return the model of `channels` from the windows of each speed bin."""
    envelope_band_count = count_envelope_bands(bands)

    def fit_bin(windows: Sequence[TrainingWindow]) -> LevelBin:
        line_powers = [
            np.exp(window.get_log_psd(channels))
            @ (bands.bin_counts * ~order_lines.find_unmasked_bands(bands, window.speed))
            for window in windows
        ]
        envelopes = [window.get_envelope(channels, envelope_band_count) for window in windows]
        return LevelBin(
            compute_quantile(line_powers, 0.5), compute_quantile(envelopes, UPPER_QUANTILE)
        )

    return LevelModel(list(map(fit_bin, binned_windows)))


def compute_margins(rises: Sequence[Levels]) -> Levels:
    """Return the upper quantile of healthy `rises`, or 0 where that is lower or unknown."""
    by_level = zip(*(rise.get_arrays() for rise in rises), strict=True)
    return Levels(*(np.fmax(compute_quantile(values, UPPER_QUANTILE), 0) for values in by_level))


def compute_quantile(arrays: Sequence[Array], quantile: float) -> Array:
    """Return the nearest-rank `quantile` of each element over `arrays`, ignoring NaN.

    `np.nanquantile` loops over the elements in Python, and warns where all are NaN.
    """
    ranked = np.sort(arrays, axis=0)
    last_ranks = np.maximum(np.count_nonzero(~np.isnan(ranked), axis=0) - 1, 0)
    ranks = np.rint(quantile * last_ranks).astype(int)
    return np.asarray(np.take_along_axis(ranked, ranks[None], axis=0)[0], F32)


def count_envelope_bands(bands: FrequencyBands) -> int:
    """Return the number of envelope bands that go with a PSD of these `bands`."""
    return len(get_envelope_edges_hz(int(bands.edges[-1]), 1.0)) - 1


@lru_cache(maxsize=64)
def list_wide_band_edges_hz(bin_count: int, resolution_hz: float) -> Array:
    """Return the edges [wide band + 1] for a PSD of `bin_count` bins; each holds two at least."""
    edges = [0]
    while edges[-1] < bin_count:
        edges.append(max(edges[-1] + 2, round(WIDE_BAND_RATIO * edges[-1])))
    return np.asarray(np.clip(np.array(edges) - 0.5, 0, bin_count - 1) * resolution_hz)


@lru_cache(maxsize=64)
def _make_wide_band_matrices(bin_count: int, resolution_hz: float) -> tuple[Array, Array]:
    """Return which bands each wide band holds, [band, wide band]: as it is, and widened."""
    centres_hz = make_frequency_bands(bin_count, resolution_hz).centres_hz[:, None]
    edges_hz = list_wide_band_edges_hz(bin_count, resolution_hz)
    membership, widened = (
        (centres_hz >= edges_hz[:-1] / factor) & (centres_hz < edges_hz[1:] * factor)
        for factor in (1, 1 + FREQUENCY_TOLERANCE)
    )
    return membership.astype(F32), widened.astype(F32)


def _get_key(bands: FrequencyBands) -> tuple[int, float]:
    return int(bands.edges[-1]), bands.resolution_hz


def _compute_log_power(power: Array) -> Array:
    return np.asarray(np.log(power + np.finfo(F32).tiny), F32)


def _compute_running_max(values: Array, radius: int) -> Array:
    """Return the maximum of `values` [row, index] over `radius` indices to either side."""
    maxima = values.copy()
    for shift in range(1, radius + 1):
        np.maximum(maxima[:, shift:], values[:, :-shift], out=maxima[:, shift:])
        np.maximum(maxima[:, :-shift], values[:, shift:], out=maxima[:, :-shift])
    return maxima
