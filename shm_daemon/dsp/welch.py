"""The power spectral density (PSD) by the method of Welch (1967), equal to `scipy.signal.welch`.

Two real segments a and b share one complex FFT, as z = a + jb. Their spectra need not be
separated, because |A[k]|² + |B[k]|² = (|Z[k]|² + |Z[-k]|²) / 2. The FFT is in single precision,
so the mean is subtracted before it. It is divided by √N, so that its squares stay within range for
signals from 10⁻¹⁶ to 10¹⁶.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shm_daemon.common.jit import jit_inline, jit_no_alloc
from shm_daemon.dsp.fft.transform import (
    MIN_FFT_LENGTH,
    FftPlan,
    compute_fft,
    make_plan,
    make_workspace,
)
from shm_daemon.dsp.float32 import Float32Signals, convert_to_float32
from shm_daemon.dsp.settings import SpectrumSettings, Taper
from shm_daemon.errors import InputError
from shm_daemon.records.arrays import Array

_DEFAULT_WINDOW_LENGTH = 16384
_MIN_DEFAULT_WINDOW_S, _MAX_DEFAULT_WINDOW_S = 1.0, 8.0
_MIN_WINDOW_LENGTH = 64
_SEGMENTS_PER_WINDOW = 8
"""This gives 15 Welch averages at 50% overlap."""
_PREFERRED_MIN_SEGMENT_LENGTH, _MIN_SEGMENTS_PER_WINDOW = 256, 4
"""A short window has as few as 7 averages, to keep the resolution of this segment length."""
_PAIRS_PER_PARTIAL_SUM = 32
"""Of segments, whose power is summed in single precision: that rounds by less than the FFT."""

_TAPER_COEFFICIENTS: dict[Taper, tuple[float, ...]] = {
    "boxcar": (1.0,),
    "hann": (0.5, -0.5),
    "hamming": (0.54, -0.46),
    "blackman": (0.42, -0.5, 0.08),
    "blackmanharris": (0.35875, -0.48829, 0.14128, -0.01168),
    "flattop": (0.21557895, -0.41663158, 0.277263158, -0.083578947, 0.006947368),
}
"""c in w[n] = Σ c[k] · cos(2πkn/N). They also give each taper's DFT, and they avoid
`scipy.signal`, whose import takes about a second."""


class WelchResult(NamedTuple):
    """The PSD of each channel, with its bin spacing and its number of averaged segments."""

    psd: Array
    """[channel, bin], float64, unit²/Hz, one-sided."""
    resolution_hz: float
    averages: int


class _SegmentPlan(NamedTuple):
    """The precomputed arrays for one segment length and one set of options."""

    hop_samples: int
    taper: Array
    """[sample], float32."""
    unit_ramp: Array
    """[sample]: a line with zero mean and unit norm. Empty unless `detrend` is `linear`."""
    taper_dft: Array
    """The taper's nonzero DFT bins from 0, with bin 0 halved. Empty unless `detrend` is `none`."""
    fft_plan: FftPlan


def compute_window_length(sample_rate_hz: float, settings: SpectrumSettings) -> int:
    """Return the number of samples in one analysis window: at least one segment, and 64.

    If `settings.window_s` is None, use 16384 samples, limited to between 1 s and 8 s and extended
    to 8 segments of `settings.segment_samples`.
    """
    segment_length = settings.segment_samples or 0
    if settings.window_s is None:
        length = max(_DEFAULT_WINDOW_LENGTH, _MIN_DEFAULT_WINDOW_S * sample_rate_hz)
        length = min(length, _MAX_DEFAULT_WINDOW_S * sample_rate_hz)
        length = max(length, _SEGMENTS_PER_WINDOW * segment_length)
    else:
        length = max(settings.window_s * sample_rate_hz, segment_length)
    return max(round(length), _MIN_WINDOW_LENGTH)


def compute_segment_length(window_length: int, settings: SpectrumSettings) -> int:
    """Return the FFT length for a window of `window_length` samples.

    Use `settings.segment_samples` if it fits. Otherwise use the largest power of two that fits 8
    times, or up to 256 samples if that fits 4 times.
    """
    if window_length < MIN_FFT_LENGTH:
        raise InputError(
            f"a spectrum needs {MIN_FFT_LENGTH} samples or more, but got {window_length}"
        )
    if settings.segment_samples is not None and settings.segment_samples <= window_length:
        return settings.segment_samples
    max_length = max(
        window_length // _SEGMENTS_PER_WINDOW,
        min(window_length // _MIN_SEGMENTS_PER_WINDOW, _PREFERRED_MIN_SEGMENT_LENGTH),
        MIN_FFT_LENGTH,
    )
    return 1 << (max_length.bit_length() - 1)


def welch(
    signals: Array | Float32Signals, sample_rate_hz: float, settings: SpectrumSettings
) -> WelchResult:
    """Estimate the one-sided PSD, in unit²/Hz, of each channel of `signals` [channel, sample]."""
    signals = signals if isinstance(signals, Float32Signals) else convert_to_float32(signals)
    sample_count = signals.samples.shape[1]
    length = compute_segment_length(sample_count, settings)
    plan, power_scale = _make_segment_plan(length, settings)
    averages = (sample_count - length) // plan.hop_samples + 1
    if settings.average == "mean":
        psd = _sum_periodograms(signals, plan, power_scale / (sample_rate_hz * averages))
    else:
        scale = power_scale / (sample_rate_hz * _compute_median_bias(averages))
        psd = np.empty((len(signals.rows), length // 2 + 1))
        for channel_psd, row, offset in zip(psd, signals.rows, signals.offsets, strict=True):
            samples = sliding_window_view(signals.samples[row], length)[:: plan.hop_samples].copy()
            segments = Float32Signals(samples, np.arange(averages), np.full(averages, offset))
            # `np.median` would double the time of the estimate.
            ranked = np.sort(_sum_periodograms(segments, plan, scale), axis=0)
            channel_psd[:] = (ranked[averages // 2] + ranked[(averages - 1) // 2]) / 2
    psd[:, :: length // 2] /= 2  # 0 Hz and the Nyquist frequency have no negative counterpart
    return WelchResult(psd, sample_rate_hz / length, averages)


@lru_cache(maxsize=16)
def _make_segment_plan(length: int, settings: SpectrumSettings) -> tuple[_SegmentPlan, float]:
    """Return the plan for segments of `length` samples, and the one-sided power scale 2 / Σw²."""
    coefficients = np.array(_TAPER_COEFFICIENTS[settings.window]) / np.sqrt(length)
    phases_rad = 2 * np.pi / length * np.outer(range(len(coefficients)), np.arange(length))
    taper = coefficients @ np.cos(phases_rad)
    ramp = np.linspace(-1, 1, length if settings.detrend == "linear" else 0)
    plan = _SegmentPlan(
        hop_samples=length - int(length * settings.overlap),
        taper=taper.astype(np.float32),
        unit_ramp=(ramp / np.linalg.norm(ramp)).astype(np.float32),
        taper_dft=coefficients * length / 2 if settings.detrend == "none" else np.empty(0),
        fft_plan=make_plan(length),
    )
    return plan, 2 / float(taper @ taper)


def _compute_median_bias(segment_count: int) -> float:
    """Return the expected ratio of the median of `segment_count` periodograms to the true PSD.

    Each bin of a periodogram is exponentially distributed. With unit mean, the k-th smallest of n
    such values has the expectation 1/n + 1/(n - 1) + ... + 1/(n - k + 1). For odd n the median has
    k = (n + 1) / 2, and this sum equals the alternating harmonic sum 1 - 1/2 + 1/3 - ... + 1/n
    (Allen et al., 2012, appendix B). It tends to ln 2. An even count uses the odd count below it,
    which is SciPy's convention.
    """
    odd_count = segment_count if segment_count % 2 else segment_count - 1
    return sum((-1.0) ** (term + 1) / term for term in range(1, odd_count + 1))


def _sum_periodograms(signals: Float32Signals, plan: _SegmentPlan, scale: float) -> Array:
    """Return `scale` · Σ|A[k]|² over each channel's segments, [channel, bin]."""
    length = len(plan.taper)
    out = np.zeros((len(signals.rows), length // 2 + 1))
    power = np.zeros(plan.fft_plan.output_length, np.float32)
    scratch = make_workspace(length), power, np.empty(2)
    _sum_periodograms_kernel(signals, plan, *scratch, scale, out)
    return out


@jit_no_alloc
def _sum_periodograms_kernel(
    signals: Float32Signals,
    plan: _SegmentPlan,
    z: Array,
    power: Array,
    segment_means: Array,
    scale: float,
    out: Array,
) -> None:
    """Add to `out` for `_sum_periodograms`. The FFT workspace `z` and the next two are scratch."""
    samples, rows, offsets = signals
    hop_samples, taper, unit_ramp, taper_dft, fft_plan = plan
    length, bin_indices = len(taper), fft_plan.bin_indices
    pair_count = (samples.shape[1] - length) // (2 * hop_samples) + 1
    for channel in range(len(rows)):
        for pair in range(pair_count):
            start = 2 * hop_samples * pair
            for part in range(2):  # real, imaginary
                segment = samples[rows[channel]][start + part * hop_samples :]
                if len(segment) >= length:
                    mean = _detrend_and_taper(segment, unit_ramp, taper, z[part])
                    segment_means[part] = offsets[channel] + mean
                else:  # the last of an odd number of segments is paired with zeros
                    segment_means[part] = 0.0
                    for n in range(length):
                        z[part, n] = 0.0
            compute_fft(z, fft_plan)
            for k in range(len(taper_dft)):  # without detrending, restore the means
                for part in range(2):
                    z[part, bin_indices[k]] += taper_dft[k] * segment_means[part]
                    z[part, bin_indices[-k]] += taper_dft[k] * segment_means[part]
            for n in range(len(power)):
                power[n] += z[0, n] * z[0, n] + z[1, n] * z[1, n]
            if pair == pair_count - 1 or (pair + 1) % _PAIRS_PER_PARTIAL_SUM == 0:
                for k in range(out.shape[1]):
                    out[channel, k] += (power[bin_indices[k]] + power[bin_indices[-k]]) * (
                        scale / 2
                    )
                for n in range(len(power)):
                    power[n] = 0.0


@jit_inline
def _detrend_and_taper(segment: Array, unit_ramp: Array, taper: Array, out: Array) -> float:
    """Write the detrended, tapered start of `segment` to `out`; return the subtracted mean."""
    pivot = segment[len(taper) // 2]  # subtracted first, so that the float32 sums stay small
    total = slope = np.float32(0)
    for n in range(len(taper)):
        out[n] = segment[n] - pivot
        total += out[n]
    for n in range(len(unit_ramp)):
        slope += out[n] * unit_ramp[n]
    for n in range(len(unit_ramp)):
        out[n] -= slope * unit_ramp[n]
    mean = np.float32(total / len(taper))
    for n in range(len(taper)):
        out[n] = (out[n] - mean) * taper[n]
    return float(np.float64(pivot) + mean)
