"""A rig's input side: from blocks to windows and their features, with speed and sensor health."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.detection.baseline import Baseline
from shm_daemon.analyzers.protocol import SignalTick, WindowEvent
from shm_daemon.config.rig import RigSettings
from shm_daemon.monitor.arrival_stream import ArrivalStream
from shm_daemon.monitor.config_checks import describe_unused_settings
from shm_daemon.monitor.preprocessing import Preprocessor
from shm_daemon.monitor.speed_history import SpeedHistory
from shm_daemon.monitor.state import MonitorState
from shm_daemon.records.alarms import AlarmCondition, AlarmEvent
from shm_daemon.records.detection import Detection
from shm_daemon.records.faults import FaultCode, SensorFault, SkipReason
from shm_daemon.records.inputs import Block, BypassChannel
from shm_daemon.records.signals import SPEED_CHANNEL, Speed, Window
from shm_daemon.records.tip_timing import ARRIVAL_CHANNEL, ArrivalBlock
from shm_daemon.windowing.alignment import ClockDomain
from shm_daemon.windowing.events import BlockEvent, StreamEvent
from shm_daemon.windowing.timeouts import ANY_STREAM, StreamWatchdog
from shm_daemon.windowing.windower import Windower

SIGNAL_TICK_S = 1.0

type InputEvent = BlockEvent | Window | StreamEvent | SignalTick


class RigStreams:
    """Built around one baseline, or none. Analyzers see it as their `RigView`."""

    def __init__(
        self,
        settings: RigSettings,
        artifacts: ModelArtifacts,
        baseline: Baseline | None,
        state: MonitorState,
    ) -> None:
        self._settings, self._baseline = settings, baseline
        self._persistent, self._state = state.persistent, state.transient
        learning = state.persistent.article.learning
        self.bypassed_channels = frozenset(state.persistent.bypasses.by_channel)
        self.preprocessor = Preprocessor(
            settings, artifacts, baseline, learning, self._state, self.bypassed_channels
        )
        self.windower = Windower(
            settings, self.preprocessor.get_window_length, self._state.windower
        )
        self._speed_history = SpeedHistory(settings, self._state.speed_history)
        # A new baseline may be learned just because the channels have changed.
        expected = None if learning and not learning.extend else baseline
        self._expected_channels = expected.channels if expected else ()
        self._watchdog = StreamWatchdog(
            self.windower,
            settings.silence_s,
            self._expected_channels,
            bool(expected.acquisition.get("bursts")) if expected else None,
            self._persistent.burst_period_s,
        )
        self._checked_rates_hz: dict[str, float] = {}
        self._unused_settings = ""

    @property
    def open_alarms(self) -> Sequence[AlarmEvent]:
        return self._persistent.alarm_manager.events

    @property
    def clocks(self) -> Sequence[ClockDomain]:
        return self._state.windower.clocks

    @property
    def signal_s(self) -> float:
        return self._state.windower.signal_s

    @property
    def is_running(self) -> bool:
        return self._state.is_running

    @property
    def has_tip_timing(self) -> bool:
        return self._state.arrival_stream is not None

    def measure_speed(self, duration_s: float) -> Speed:
        return self._speed_history.measure_speed(duration_s, self.signal_s)

    def select_live_clocks[T](self, by_clock: dict[str, T]) -> dict[str, T]:
        return {clock.name: by_clock[clock.name] for clock in self.clocks if clock.name in by_clock}

    def reset(self) -> None:
        """Forget the streams: their buffers, faults and speed. The next blocks start them anew."""
        self.windower.reset_streams()
        self._state.deferred_window = None
        self._speed_history.reset()
        self._state.arrival_stream = None
        self._state.sensor_faults.states.clear()

    def bypass_channel(self, command: BypassChannel) -> str:
        """Start a bypass, which applies once the pipeline is rebuilt; return its channel."""
        names = [*self._expected_channels, *(n for clock in self.clocks for n in clock.channels)]
        is_vibration = {name: self.preprocessor.get_channel(name).is_vibration for name in names}
        name = self._persistent.bypasses.add_bypass(command, is_vibration)
        self._state.sensor_faults.states.pop(name, None)
        return name

    def report_speed(self, rpm: float) -> None:
        self.windower.report_speed(rpm)
        self._speed_history.add_reading(rpm, self.signal_s)

    def process_block(self, block: Block) -> Iterator[InputEvent]:
        """Yield the block's own event first, then what follows from it."""
        state = self._state
        for event in self.windower.process_block(block):
            if isinstance(event, BlockEvent):
                self._speed_history.add_block(event, state.windower.signal_s)
            yield event
        is_multi_clock = len(state.windower.clocks) > 1
        if is_multi_clock and (rpm := self._speed_history.pop_tach_rpm()) is not None:
            self.windower.report_speed(rpm)
        if (elapsed_s := state.windower.signal_s - state.last_signal_tick_s) >= SIGNAL_TICK_S:
            state.last_signal_tick_s = state.windower.signal_s
            self._update_run_from_reported_speed()
            yield SignalTick(elapsed_s)

    def process_arrivals(self, block: ArrivalBlock) -> list[AlarmCondition]:
        """Take a block of tip timing and its speed; return the sensor conditions."""
        state, windower = self._state, self._state.windower
        stream = state.arrival_stream = state.arrival_stream or ArrivalStream()
        speed = stream.add_block(block, windower.listening_s, windower.now_s, self._settings.speed)
        if speed and speed.rpm is not None:
            if windower.clocks:  # their windows then give the rig's speed
                self.report_speed(speed.rpm)
            else:
                state.speed = speed
                self._note_speed(0.0 if speed.motion == "stopped" else speed.rpm)
        return self._review_faults({}, (ARRIVAL_CHANNEL, ANY_STREAM))

    def process_tick(self, time_s: float) -> list[Window | StreamEvent]:
        events = list(self._watchdog.process_tick(time_s))
        self._persistent.burst_period_s = self._watchdog.burst_period_s
        if stream := self._state.arrival_stream:
            events = [e for e in events if e.channels != (ANY_STREAM,)]
            if stream.check_timeout(self._state.windower.listening_s, self._settings.silence_s):
                timeout = SensorFault(FaultCode.TIMEOUT)
                events.append(StreamEvent((ARRIVAL_CHANNEL,), timeout, stream.data_time_s))
        if self._have_all_timed_out:  # the rig may have been stopped meanwhile
            self._persistent.run.update(0.0)
        return events

    def update_run(self, event: WindowEvent) -> None:
        """Take a window's speed, before any analyzer reports on the window."""
        speed = self._state.speed = event.features.speed
        if speed.rpm is not None:
            self._note_speed(0.0 if speed.motion == "stopped" else speed.rpm)
        if event.angle_rev is not None:
            self._speed_history.confirm_tach(self._state.extractors[event.window.clock].speed.tach)

    def review_window(self, event: WindowEvent) -> list[AlarmCondition]:
        """Take a window's faults, once the analyzers have seen it; return the sensor conditions."""
        faults, detection = event.faults, event.get_record(Detection)
        if detection and event.features.speed.rpm is None:
            seems_stopped = detection.skip_reason is SkipReason.SEEMS_STOPPED
            self._state.is_running = not seems_stopped
            if seems_stopped:  # then it need not report a speed
                faults = {name: fault for name, fault in faults.items() if name != SPEED_CHANNEL}
                self._note_speed(0.0)
            elif detection.verdict != "unknown":
                self._note_speed(self._persistent.run.max_rpm or 1.0)
        checked = event.window.channels
        if event.features.channels:
            checked = (*checked, SPEED_CHANNEL, ANY_STREAM)
        return self._review_faults(faults, checked)

    def review_stream_event(self, event: StreamEvent) -> list[AlarmCondition]:
        """Take a gap, a lag or a timeout; return the sensor conditions."""
        channels = event.channels
        if event.fault.code is FaultCode.TIMEOUT:
            unknown = self._select_unknown_channels(channels)
            if dismissed := self._state.sensor_faults.dismiss_channels(unknown):
                self.windower.remove_channels(dismissed)
                channels = tuple(name for name in channels if name not in dismissed)
        return self._review_faults(dict.fromkeys(channels, event.fault), ())

    @property
    def _have_all_timed_out(self) -> bool:
        """Whether something has been heard, and now only bypassed channels send, if any."""
        is_timed_out = [
            source.is_timed_out
            for source in self.windower.sources
            if not self.bypassed_channels.issuperset(source.channels)
        ]
        if stream := self._state.arrival_stream:
            is_timed_out.append(stream.is_timed_out)
        return bool(is_timed_out) and all(is_timed_out)

    def _update_run_from_reported_speed(self) -> None:
        """Follow the speed also while no window is completed."""
        clocks = self._state.windower.clocks
        if not any(clock.is_contiguous for clock in clocks):
            speed = self.measure_speed(SIGNAL_TICK_S)
            if speed.rpm is not None:
                self._note_speed(0.0 if speed.motion == "stopped" else speed.rpm)

    def _note_speed(self, rpm: float) -> None:
        self._state.is_running = rpm > 0
        self._persistent.alarm_manager.run_count += self._persistent.run.update(rpm)

    def _select_unknown_channels(self, channels: tuple[str, ...]) -> list[str]:
        """Return those that are not in the baseline, so that nobody misses them if others send."""
        if not self._expected_channels or self._have_all_timed_out:
            return []
        expected, get_channel = (
            {*self._expected_channels, ARRIVAL_CHANNEL},
            self.preprocessor.get_channel,
        )
        return [n for n in channels if n not in expected and get_channel(n).role != "tach"]

    def _review_faults(
        self, faults: Mapping[str, SensorFault], checked: tuple[str, ...]
    ) -> list[AlarmCondition]:
        faults = {
            name: fault
            for name, fault in faults.items()
            if name not in self.bypassed_channels and fault.code is not FaultCode.BYPASSED
        }
        self._state.sensor_faults.update(faults, checked)
        conditions = self._state.sensor_faults.make_conditions()
        was_running = self._state.speed.motion != "stopped"
        if conditions and was_running and not checked and self._have_all_timed_out:
            conditions[-1] = replace(conditions[-1], level="critical")  # nothing is being watched
        if (rates_hz := self._watchdog.get_sample_rates_hz()) != self._checked_rates_hz:
            messages = describe_unused_settings(self._settings, rates_hz) if rates_hz else ()
            self._checked_rates_hz, self._unused_settings = rates_hz, "; ".join(messages)
        if self._unused_settings:
            conditions.append(AlarmCondition("sensor", "config", "warning", self._unused_settings))
        return conditions
