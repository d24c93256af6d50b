"""A window of samples, and the features that are extracted from it."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from shm_daemon.records.arrays import Array
from shm_daemon.records.faults import SensorFault
from shm_daemon.records.record import (
    Record,
    RetentionPriority,
    Row,
    make_numeric_fields,
    make_row_fields,
)

SPEED_CHANNEL = "rpm"
"""The channel name under which a fault of the reported speed is listed."""

Motion = Literal["steady", "run-up", "run-down", "stopped", "unmeasured"]
"""`unmeasured`: there is no speed signal, as on a structure at rest."""


class Window(Struct, frozen=True):
    """Gapless, aligned samples of one clock's channels, in engineering units."""

    clock: str
    channels: tuple[str, ...]
    samples: Array
    """[channel, sample], C-contiguous, float32 or float64. They may be a block's own."""
    sample_rate_hz: float
    time_s: float
    """The Unix time of the last sample."""
    rpm: Any = None
    """The speed that the stream reported: None, a float or [sample]. msgspec has no such union."""
    is_contiguous: bool = False
    """Whether the clock's previous window ended at the sample before this one's first."""


class Speed(Struct, frozen=True):
    """The shaft speed during one window. The values are None if `motion` is `unmeasured`."""

    motion: Motion
    rpm: float | None = None
    """The window's mean."""
    lowest_rpm: float | None = None
    highest_rpm: float | None = None


class Orders(Record, frozen=True, tag="orders"):
    """The order vectors of one window: the response at multiples of the shaft speed (1X, 2X)."""

    retention_priority = RetentionPriority.ORDERS

    channels: tuple[str, ...]
    orders: tuple[float, ...]
    vectors: Array
    """[channel, order], complex: peak amplitude and phase. NaN where it cannot be measured."""
    phased: bool
    """Whether phases are referenced to a keyphasor's edge. If not, only amplitudes are valid."""
    speed: Speed

    def to_rows(self) -> Iterator[Row]:
        vectors = self.vectors.ravel()
        columns = {"amplitude": np.abs(vectors)}
        if self.phased:
            columns["phase_deg"] = np.angle(vectors, deg=True)
        speed, labels = make_numeric_fields(rpm=self.speed.rpm), [f"{k:g}" for k in self.orders]
        all_tags = ({"channel": name, "order": label} for name in self.channels for label in labels)
        for tags, fields in zip(all_tags, make_row_fields(**columns), strict=True):
            if fields:
                yield tags, fields | speed


class WindowFeatures(Struct, frozen=True):
    """The spectra, levels, speed, orders and sensor faults of one window."""

    clock: str
    time_s: float
    """The Unix time of the last sample."""
    window_samples: int
    sample_rate_hz: float
    channels: tuple[str, ...]
    psd: Array
    """[channel, bin], unit²/Hz, one-sided; bin k lies at k · resolution_hz."""
    resolution_hz: float
    averages: int
    """The number of Welch segments in `psd`."""
    rms: Array
    """[channel], about the mean."""
    peak: Array
    """[channel], the largest absolute deviation from the mean."""
    speed: Speed
    orders: Orders | None = None
    faults: dict[str, SensorFault] = {}
    """Sensor faults by channel, including the tach. A faulty channel's features are invalid."""
    envelope: Array | None = None
    """[channel, envelope band]: the prominence of the lines in the squared-envelope spectrum; see
    `dsp.envelope`. None if the window is too short for one."""

    @property
    def duration_s(self) -> float:
        return self.window_samples / self.sample_rate_hz

    def select_channels(self, names: Collection[str]) -> WindowFeatures:
        """Return the features of those of its channels that are in `names`."""
        if len(names) == len(self.channels):
            return self
        rows = [row for row, name in enumerate(self.channels) if name in names]
        channels, orders = tuple(self.channels[row] for row in rows), self.orders
        return replace(
            self,
            channels=channels,
            psd=self.psd[rows],
            rms=self.rms[rows],
            peak=self.peak[rows],
            orders=orders and replace(orders, channels=channels, vectors=orders.vectors[rows]),
            envelope=None if self.envelope is None else self.envelope[rows],
        )
