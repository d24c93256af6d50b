"""Extracts each window's features in the way that its baseline's were, and checks its speed."""

import statistics
from functools import cached_property, lru_cache

import numpy as np
from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.detection.baseline import Baseline, SpectrumSpec
from shm_daemon.analyzers.protocol import LearningRequest, RevolutionEvent, WindowEvent
from shm_daemon.common.sample_rates import is_same_rate
from shm_daemon.config.rig import RigSettings
from shm_daemon.dsp.features import FeatureExtractor, FeatureExtractorState
from shm_daemon.dsp.revolutions import DemodulatorState
from shm_daemon.dsp.settings import SpectrumSettings
from shm_daemon.dsp.welch import compute_window_length
from shm_daemon.monitor.order_tracking import make_revolution_event
from shm_daemon.monitor.run_state import StuckSpeedDetector
from shm_daemon.monitor.state import TransientState
from shm_daemon.records.faults import FaultCode, SensorFault
from shm_daemon.records.inputs import MAX_CHANNELS, Block
from shm_daemon.records.signals import SPEED_CHANNEL, Speed, Window, WindowFeatures
from shm_daemon.windowing.alignment import MIN_WINDOW_FRACTION
from shm_daemon.windowing.windower import WindowLength

MAX_SINGLE_WINDOW_RECORD = 1.5
"""In windows. A shorter record is one window, so that a third of it is not discarded."""


class Preprocessor:
    """Turns windows into `WindowEvent`s.

    The baseline's window and spectrum settings apply, unless a new one is learned with others.
    """

    def __init__(
        self,
        settings: RigSettings,
        artifacts: ModelArtifacts,
        baseline: Baseline | None,
        learning: LearningRequest | None,
        state: TransientState,
        bypassed_channels: frozenset[str],
    ) -> None:
        self._bypassed_channels = bypassed_channels
        self._artifacts, self._baseline, self._state = artifacts, baseline, state
        self._is_relearning = bool(learning and not learning.extend)
        self._specs = baseline.spectrum_specs if baseline else {}
        spectrum = settings.spectrum
        if baseline and "spectrum" in baseline.acquisition:
            spectrum = SpectrumSettings(**baseline.acquisition["spectrum"])
        if self._is_relearning and spectrum != settings.spectrum:
            spectrum, self._specs = settings.spectrum, {}
        # Detection needs the 1X vector and a limit its order, whichever orders are stored.
        limited_orders = [float(limit.order) for limit in settings.limits if limit.order]
        track = tuple(dict.fromkeys([*settings.orders.track, 1.0, *limited_orders]))
        orders = settings.orders.model_copy(update={"track": track})
        speed = baseline.apply_tach_edge(settings.speed) if baseline else settings.speed
        self._settings = settings.model_copy(
            update={"spectrum": spectrum, "orders": orders, "speed": speed}
        )
        self.get_channel = lru_cache(2 * MAX_CHANNELS)(settings.get_channel)
        self._find_tach = lru_cache(2 * MAX_CHANNELS)(settings.find_tach)
        self._get_settings_for_segment = lru_cache(self._make_settings_for_segment)

    def get_window_length(self, block: Block) -> WindowLength:
        """Return the window length for a block's clock."""
        record_samples = self._artifacts.record_samples.get(block.channels[0], 2**63)
        if spec := self._find_spec(block.channels, block.sample_rate_hz):
            length = spec.window_samples
            is_slightly_short = MIN_WINDOW_FRACTION * length <= record_samples < length
            return WindowLength(
                record_samples if is_slightly_short else length, not self._is_relearning
            )
        length = compute_window_length(block.sample_rate_hz, self._settings.spectrum)
        is_single_window = record_samples < MAX_SINGLE_WINDOW_RECORD * length
        return WindowLength(record_samples if is_single_window else length, False)

    def process_window(self, window: Window) -> WindowEvent:
        """Scale `window` to engineering units, and extract its features."""
        sensitivities = [[self.get_channel(name).sensitivity] for name in window.channels]
        if any(row != [1] for row in sensitivities):
            divisors = np.array(sensitivities, window.samples.dtype)
            window = replace(window, samples=window.samples / divisors)
        settings, state = self._settings, self._state
        spec = self._find_spec(window.channels, window.sample_rate_hz)
        if spec and window.samples.shape[1] >= MIN_WINDOW_FRACTION * spec.window_samples:
            # The same bins, although the window is a little shorter or the rate rounded otherwise.
            settings = self._get_settings_for_segment(2 * (spec.bin_count - 1))
            window = replace(window, sample_rate_hz=spec.sample_rate_hz)
        if window.clock not in state.extractors:
            self._add_clock(window.clock)
        extractor = FeatureExtractor(settings, state.extractors[window.clock])
        features, angle_rev = extractor.extract(window, self._find_tach(window.channels))
        excluded = self._bypassed_channels.union(state.ended_bypasses)
        if excluded and (bypassed := [name for name in features.channels if name in excluded]):
            state.ended_bypasses = [name for name in state.ended_bypasses if name not in bypassed]
            bypasses = dict.fromkeys(bypassed, SensorFault(FaultCode.BYPASSED))
            features = replace(features, faults=features.faults | bypasses)
        if self._is_speed_stuck(features):
            fault = SensorFault(FaultCode.SPEED_STUCK, {"rpm": features.speed.rpm or 0.0})
            faults = features.faults | {SPEED_CHANNEL: fault}
            features = replace(features, speed=Speed("unmeasured"), faults=faults)
        elif code := self._check_missing_speed(window, features):
            faults = features.faults | {SPEED_CHANNEL: SensorFault(code)}
            features = replace(features, faults=faults)
        return WindowEvent(window, features, angle_rev, dict(features.faults))

    def track_revolutions(self, event: WindowEvent) -> RevolutionEvent | None:
        """Return the order vectors by revolution of the window that was just processed."""
        state = self._state.demodulators.setdefault(event.window.clock, DemodulatorState())
        return make_revolution_event(event, state)

    def _add_clock(self, name: str) -> None:
        """Create a clock's state, and drop that of clocks that no longer exist."""
        state = self._state
        for removed in state.extractors.keys() - {clock.name for clock in state.windower.clocks}:
            del state.extractors[removed], state.stuck_speed_detectors[removed]
            state.demodulators.pop(removed, None)
        state.extractors[name] = FeatureExtractorState()
        state.stuck_speed_detectors[name] = StuckSpeedDetector()

    def _is_speed_stuck(self, features: WindowFeatures) -> bool:
        channels = zip(features.channels, features.rms.tolist(), strict=True)
        valid_rms = {name: rms for name, rms in channels if name not in features.faults}
        if not valid_rms:
            return False
        learned_rms = []
        if features.speed.motion == "stopped":
            learned_rms = [self._running_rms[n] for n in valid_rms if n in self._running_rms]
        return self._state.stuck_speed_detectors[features.clock].update(
            features.speed,
            statistics.median(valid_rms.values()),
            features.duration_s,
            statistics.median(learned_rms) if learned_rms else None,
        )

    @cached_property
    def _running_rms(self) -> dict[str, float]:
        """By channel: the median RMS of the baseline's training windows, if they had a speed."""
        groups = self._baseline.groups if self._baseline else ()
        return {
            name: float(rms)
            for group in groups
            if group.speed_map.ranges_rpm
            for name, rms in zip(group.channels, np.nanmedian(group.training_rms, 0), strict=True)
        }

    def _check_missing_speed(self, window: Window, features: WindowFeatures) -> FaultCode | None:
        """Return the fault if a window lacks a speed that it needs, with no tach fault to blame."""
        if features.speed.rpm is not None or features.faults.keys() - features.channels:
            return None
        if window.rpm is not None:
            return FaultCode.SPEED_TIMEOUT
        if self._baseline and window.is_contiguous and not self._is_relearning:
            is_required = all(group.check_speed(features.speed) for group in self._baseline.groups)
            return FaultCode.SPEED_REQUIRED if is_required else None
        return None

    def _find_spec(self, channels: tuple[str, ...], rate_hz: float) -> SpectrumSpec | None:
        """Return how the baseline measured any of `channels` at `rate_hz`, if it did."""
        specs = (self._specs[name] for name in channels if name in self._specs)
        return next((spec for spec in specs if is_same_rate(rate_hz, spec.sample_rate_hz)), None)

    def _make_settings_for_segment(self, segment_samples: int) -> RigSettings:
        spectrum = self._settings.spectrum.model_copy(update={"segment_samples": segment_samples})
        return self._settings.model_copy(update={"spectrum": spectrum})
