"""The averaged spectrum of a dwell, and its sampling statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
from msgspec import Struct

from shm_daemon.common.jit import jit_no_alloc
from shm_daemon.records.arrays import Array

SEGMENTS_PER_AVERAGE = 2.11
"""Hann-tapered segments at 50% overlap that carry the information of one independent periodogram:
35/18 for the correlation of neighbouring bins, times 38/35 for that of overlapping segments."""
MIN_SEGMENT_COUNT = 8
"""With fewer segments, noise hides all but the strongest modes. Empirical."""


class SpectrumSum(Struct, frozen=True):
    """A sum of Hann-tapered cross-periodograms at about one speed."""

    cospectrum_sum: Array
    """[pair, bin], float32: the real part, for each pair of `list_pairs`, at any scale."""
    segment_counts: Array
    """[channel]. A channel lacks the segments in which it was faulty."""
    resolution_hz: float
    duration_s: float
    """Of the signal, without gaps."""
    start_s: float
    end_s: float
    """The Unix times of the first and last samples."""
    rpm: float
    """The mean speed. All three speeds are 0 if there is no speed signal."""
    min_rpm: float
    max_rpm: float

    @property
    def has_enough_segments(self) -> bool:
        return bool(self.segment_counts.max() >= MIN_SEGMENT_COUNT)


@cache
def list_pairs(channel_count: int) -> Array:
    """Return the two channels [2, pair] of each pair: first each with itself, which is its PSD."""
    return np.hstack([np.diag_indices(channel_count), np.triu_indices(channel_count, 1)])


def add_cospectra(samples: Array, segment_samples: int, sums: Array) -> Array:
    """Apply Welch's method to `samples` [channel, sample], float32, at 50% overlap.

    Add to `sums`, a `cospectrum_sum`, and return the `segment_counts`. A segment with a NaN
    counts for the other channels only. `dsp.welch` is faster, but discards the phases.
    """
    from scipy.fft import rfft  # slow to import, and a test without dwells needs none

    taper, segment_counts = _make_taper(segment_samples), np.zeros(len(samples), int)
    tapered = np.empty((len(samples), segment_samples), np.float32)
    for start in range(0, samples.shape[1] - segment_samples + 1, segment_samples // 2):
        _taper_segments(samples, start, taper, tapered, segment_counts)
        _add_products(rfft(tapered).view(np.float32), list_pairs(len(samples)), sums)
    return segment_counts


@lru_cache(maxsize=8)
def _make_taper(length: int) -> Array:
    """Return the periodic Hann taper, scaled so that the products stay within float32's range."""
    return np.asarray(np.hanning(length + 1)[:-1] / length**0.5, np.float32)


@jit_no_alloc
def _taper_segments(samples: Array, start: int, taper: Array, out: Array, counts: Array) -> None:
    """Fill `out` [channel, sample] from `start` on, less its mean. Count the finite segments."""
    for channel in range(len(out)):
        segment, row, total = samples[channel][start:], out[channel], np.float32(0)
        for n in range(len(row)):
            total += segment[n]
        mean, is_finite = np.float32(total / len(row)), abs(total) < np.inf
        counts[channel] += is_finite
        for n in range(len(row)):
            row[n] = (segment[n] - mean) * taper[n] if is_finite else np.float32(0)


@jit_no_alloc
def _add_products(transforms: Array, pairs: Array, sums: Array) -> None:
    """Add to `sums` [pair, bin]; `transforms` [channel, 2 · bin] has Re and Im in turn."""
    for pair in range(len(sums)):
        row, a, b = sums[pair], transforms[pairs[0, pair]], transforms[pairs[1, pair]]
        for k in range(len(row)):
            row[k] += a[2 * k] * b[2 * k] + a[2 * k + 1] * b[2 * k + 1]


def add_spectra(spectra: Sequence[SpectrumSum]) -> SpectrumSum:
    """Return the sum of `spectra`, which are in time order and have the same channels and bins."""
    first, *others = spectra
    return merge_spectra(
        spectra, sum((other.cospectrum_sum for other in others), first.cospectrum_sum)
    )


def merge_spectra(spectra: Sequence[SpectrumSum], cospectrum_sum: Array) -> SpectrumSum:
    """Return the sum of `spectra`, whose `cospectrum_sum` is already known."""
    first, *others = spectra
    duration_s = sum(spectrum.duration_s for spectrum in spectra)
    return SpectrumSum(
        cospectrum_sum=cospectrum_sum,
        segment_counts=sum((spectrum.segment_counts for spectrum in others), first.segment_counts),
        resolution_hz=first.resolution_hz,
        duration_s=duration_s,
        start_s=first.start_s,
        end_s=spectra[-1].end_s,
        rpm=sum(spectrum.rpm * spectrum.duration_s for spectrum in spectra) / duration_s,
        min_rpm=min(spectrum.min_rpm for spectrum in spectra),
        max_rpm=max(spectrum.max_rpm for spectrum in spectra),
    )


@dataclass(frozen=True)
class MaskedSpectrum:
    """A mean spectrum without its tones, whose bins can be pooled into bands of any width."""

    cospectra: Array
    """[pair, bin], for each pair of `list_pairs`."""
    channel_count: int
    average_count: float
    """The equivalent number of independent periodograms, in a sum over many bins."""
    is_usable: Array
    """[bin]: False at a tone and its leakage."""

    @property
    def bin_count(self) -> int:
        return len(self.is_usable)

    @cached_property
    def _cumulative_sums(self) -> Array:
        """[bin + 1, 2 + pair]: of the usable bins' count, their indices and their `cospectra`."""
        sums = np.zeros((self.bin_count + 1, 2 + len(self.cospectra)))
        _accumulate_bins(self.cospectra, self.is_usable, sums)
        return sums

    def pool_bins(self, starts: Array, stops: Array, pair_count: int) -> tuple[Array, Array, Array]:
        """Average the usable bins from `starts` up to `stops`, both [band].

        Return the mean of the first `pair_count` cospectra [pair, band], the mean bin [band] and
        the bin count [band]. The means are 0 where the count is.
        """
        cumulative_sums = self._cumulative_sums[:, : 2 + pair_count]
        sums = (cumulative_sums[stops] - cumulative_sums[starts]).T
        means = sums[1:] / np.maximum(sums[0], 1)
        return means[1:], means[0], sums[0]


@jit_no_alloc
def _accumulate_bins(cospectra: Array, is_usable: Array, sums: Array) -> None:
    """Fill `MaskedSpectrum._cumulative_sums`, whose first row is zero."""
    for k in range(len(is_usable)):
        weight = 1.0 if is_usable[k] else 0.0
        sums[k + 1, 0], sums[k + 1, 1] = sums[k, 0] + weight, sums[k, 1] + weight * k
        for pair in range(len(cospectra)):
            sums[k + 1, 2 + pair] = sums[k, 2 + pair] + weight * cospectra[pair, k]
