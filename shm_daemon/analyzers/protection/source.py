"""The meters and limits of the channels that arrive together in one message."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from msgspec import Struct

from shm_daemon.analyzers.protection.band_meter import BandMeter, BandMeterState
from shm_daemon.analyzers.protection.level_meter import Level, LevelMeter, LevelMeterState
from shm_daemon.analyzers.protection.limits import Exceedance, LimitTable
from shm_daemon.analyzers.protection.overload import MIN_CLIPPING_GAIN, OVERLOAD_RATIO
from shm_daemon.config.rig import RigSettings
from shm_daemon.records.arrays import Array
from shm_daemon.records.signals import Speed


class SourceState(Struct):
    channels: tuple[str, ...]
    """All of the source's, its tach included."""
    rate_hz: float
    window_samples: int
    bypassed_channels: tuple[str, ...] = ()
    level_meter: LevelMeterState | None = None
    band_meter: BandMeterState | None = None
    has_break: bool = False
    """Whether the next frame holds a gap."""
    idle_ticks: int = 0
    end_s: float = 0.0
    """The time of its newest sample."""


class SourceMeters:
    """Measures one source's vibration channels. Levels are in engineering units."""

    def __init__(self, settings: RigSettings, state: SourceState) -> None:
        self.state = state
        self.window_s = state.window_samples / state.rate_hz
        rows = [
            row
            for row, name in enumerate(state.channels)
            if settings.get_channel(name).role != "tach" and name not in state.bypassed_channels
        ]
        self.channels = tuple(state.channels[row] for row in rows)
        is_unbroken = not rows or rows[-1] - rows[0] == len(rows) - 1  # a slice copies nothing
        self._rows = slice(min(rows, default=0), max(rows, default=-1) + 1) if is_unbroken else rows
        self._omits_rows = len(rows) < len(state.channels)
        self._gains = np.array([abs(settings.get_channel(n).sensitivity) for n in self.channels])
        self._limits = LimitTable(settings.limits, self.channels)
        self._bands_hz = {
            limit.quantity: limit.band_hz for limit in self._limits.limits if limit.band_hz
        }
        self._band_rms = np.zeros((len(self._bands_hz), len(rows)))
        self._min_healthy_rms = np.full(len(rows), np.nan)
        self._build_meters()

    @property
    def levels(self) -> Array:
        """[channel, `Level`], of the last frames that were measured."""
        return np.asarray(self._meter.levels / self._gains[:, None])

    @property
    def live_channel_count(self) -> int:
        return int(np.count_nonzero(self._meter.is_live))

    @property
    def rising_channels(self) -> Iterator[str]:
        """Those whose last frame may be the first of a sudden rise."""
        return compress(self.channels, self._meter.is_rising)

    @property
    def measured_s(self) -> float:
        """The duration of the frames that `levels` are the maxima of."""
        return float(self._meter.samples.shape[1] / self.state.rate_hz)

    def set_min_healthy_rms(self, rms: Array) -> None:
        """Set the lowest level [channel] that an overload may be compared with; NaN for none."""
        self._min_healthy_rms = rms
        thresholds = OVERLOAD_RATIO * np.where(rms > 0, rms, np.inf) * self._gains
        self._meter.thresholds[:, Level.DECLIPPED_RMS] = thresholds

    def add_samples(self, samples: Array) -> bool:
        """Measure a block's `samples` [channel, sample]; return whether they need evaluating."""
        return (
            self._meter.append(samples[self._rows] if self._omits_rows else samples)
            and self._measure()
        )

    def flush(self) -> None:
        """Measure the incomplete last frame, and take the RMS over as much signal as there is."""
        self._meter.pad_frame()
        self._measure()
        self._meter.measure_partial_window()
        self._band_rms /= np.sqrt(self._meter.fill_fraction)

    def reset(self) -> None:
        """Forget all signal so far."""
        self.state.level_meter = self.state.band_meter = None
        self._build_meters()

    def find_exceedances(self, speed: Speed) -> Iterator[Exceedance]:
        """Yield the fixed limits that the last frames exceeded, at `speed`."""
        levels = self.levels
        is_clipped = levels[:, Level.DECLIPPED_RMS] > MIN_CLIPPING_GAIN * levels[:, Level.RMS]
        values = {"RMS": levels[:, Level.RMS], "peak": levels[:, Level.PEAK]}
        values |= zip(self._bands_hz, self._band_rms, strict=True)
        for quantity, channel_values in values.items():
            yield from self._limits.find_exceedances(quantity, channel_values, is_clipped, speed)

    def _build_meters(self) -> None:
        state = self.state
        state.level_meter = state.level_meter or LevelMeterState.create(
            len(self.channels), state.rate_hz, state.window_samples
        )
        self._meter = LevelMeter(state.level_meter)
        for column, quantity in (Level.RMS, "RMS"), (Level.PEAK, "peak"):
            thresholds = self._limits.get_lowest_limits(quantity) * self._gains
            self._meter.thresholds[:, column] = thresholds
        self.set_min_healthy_rms(self._min_healthy_rms)
        self._band_meter = None
        if self._bands_hz:
            self._band_limits = np.array(list(map(self._limits.get_lowest_limits, self._bands_hz)))
            self._band_meter = BandMeter(
                list(self._bands_hz.values()),
                state.rate_hz,
                state.level_meter.frame_samples,
                (len(self.channels), state.level_meter.history.shape[2]),
                state.band_meter,
            )
            state.band_meter = self._band_meter.state

    def _measure(self) -> bool:
        meter = self._meter
        needs_evaluation = meter.measure()
        if self._band_meter:
            meter.is_suspect[:, 0] |= self.state.has_break
            self.state.has_break = False
            self._band_rms = self._band_meter.measure(meter.samples, meter.is_suspect) / self._gains
            needs_evaluation |= bool((self._band_rms > self._band_limits).any())
        return needs_evaluation
