"""Which streams are expected, and how long to wait for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shm_daemon.records.faults import FaultCode, SensorFault
from shm_daemon.records.signals import Window
from shm_daemon.windowing.events import StreamEvent
from shm_daemon.windowing.windower import TIMEOUT_PERIODS, Windower

STARTUP_TIMEOUT_FACTOR = 6
"""Times `silence_s`: the wait for a stream's first data, a minute by default."""
FIRST_BURST_TIMEOUT_FACTOR = 100
"""Times `silence_s`: the wait after what may be a first burst, whose period is not known yet."""
ANY_STREAM = "streams"
"""The channel name under which a timeout is reported before any channel's name is known."""


@dataclass
class StreamWatchdog:
    """Reports the streams that have timed out or never started."""

    windower: Windower
    silence_s: float
    expected_channels: Sequence[str]
    """The baseline's; empty without one."""
    expects_bursts: bool | None
    """Whether the baseline was learned from bursts; None without one."""
    burst_period_s: float
    """The longest that the rig has shown. It outlives the windower's state."""

    def process_tick(self, time_s: float) -> Iterator[Window | StreamEvent]:
        startup_timeout_s, first_burst_timeout_s = self._compute_timeouts_s()
        yield from self.windower.process_tick(time_s, first_burst_timeout_s)
        sources = self.windower.sources
        if any(source.previous_run_samples for source in sources):
            self.burst_period_s = self.windower.burst_period_s
        if self.windower.state.listening_s > startup_timeout_s:
            received = {name for source in sources for name in source.channels}
            expected = self.expected_channels or (() if received else (ANY_STREAM,))
            if missing := tuple(name for name in expected if name not in received):
                yield StreamEvent(missing, SensorFault(FaultCode.NEVER_RECEIVED), time_s)

    def get_sample_rates_hz(self) -> dict[str, float]:
        """Return each channel's sample rate; nothing while more streams may be about to start."""
        state = self.windower.state
        if state.listening_s <= self._compute_timeouts_s()[0]:
            return {}
        return {name: clock.sample_rate_hz for clock in state.clocks for name in clock.channels}

    def _compute_timeouts_s(self) -> tuple[float, float]:
        """Return the timeouts for a stream's first data, and after what may be its first burst."""
        startup_s = STARTUP_TIMEOUT_FACTOR * self.silence_s
        first_burst_s = FIRST_BURST_TIMEOUT_FACTOR * self.silence_s
        if self.expects_bursts:
            startup_s = first_burst_s
        elif self.expects_bursts is not None:
            first_burst_s = 0.0
        periods_s = TIMEOUT_PERIODS * self.burst_period_s
        return max(startup_s, periods_s), max(first_burst_s, periods_s)
