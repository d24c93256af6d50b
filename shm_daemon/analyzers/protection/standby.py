"""Protection with no compiled kernel and no transient state, for a daemon that is starting."""

from collections.abc import Iterable

from shm_daemon.analyzers.protection.analyzer import ProtectionAnalyzer
from shm_daemon.analyzers.protocol import AnalyzerContext, AnalyzerOutput, Event
from shm_daemon.records.signals import Window
from shm_daemon.windowing.events import BlockEvent


class StandbyAnalyzer(ProtectionAnalyzer):
    """Makes up for what it lacks, so that it stops no rig that the full analysis would not."""

    def __init__(self, context: AnalyzerContext) -> None:
        super().__init__(context)
        self._buffers.running_rms = dict(self._state.last_running_rms)
        self._awaits_speed = self._state.had_speed

    def process(self, event: Event) -> Iterable[AnalyzerOutput]:
        """Skip the blocks before a speed that is due, since an unknown one has stricter rules."""
        if self._awaits_speed and isinstance(event, BlockEvent):
            timeout_s = self._context.settings.speed_timeout_s
            if self._rig.measure_speed(timeout_s).rpm is None and self._rig.signal_s < timeout_s:
                return ()
            self._awaits_speed = False
        return super().process(event)

    def update_running_level(self, window: Window) -> None:
        """Raise the running level to that of `window`, which has no features, if the rig runs."""
        speed = self._rig.measure_speed(window.samples.shape[1] / window.sample_rate_hz)
        if speed.motion in ("stopped", "unmeasured") or self._is_overloaded:
            return
        running_rms = self._buffers.running_rms
        for name, row in zip(window.channels, window.samples, strict=True):
            rms = float(row.std()) / abs(self._context.settings.get_channel(name).sensitivity)
            running_rms[name] = max(running_rms.get(name, 0.0), rms)  # ignores NaN
