"""Summarises a rig's state as one condition and its reason."""

import math
from collections.abc import Iterable, Mapping, Sequence

from shm_daemon.analyzers.protocol import Analyzer, LatestResult, StatusDraft
from shm_daemon.monitor.state import MonitorState
from shm_daemon.monitor.streams import RigStreams
from shm_daemon.records.alarms import ROTOR_KINDS, AlarmEvent
from shm_daemon.records.faults import FaultCode, SensorFault, describe_faults
from shm_daemon.records.results import Condition, RigStatus
from shm_daemon.records.tip_timing import ARRIVAL_CHANNEL


def make_status(
    state: MonitorState, streams: RigStreams, analyzers: Iterable[Analyzer]
) -> RigStatus:
    draft = StatusDraft()
    for analyzer in analyzers:
        analyzer.update_status(draft)
    alarm_manager, transient = state.persistent.alarm_manager, state.transient
    sources, bypasses = streams.windower.sources, state.persistent.bypasses
    faults = transient.sensor_faults.faults
    faults |= dict.fromkeys(bypasses.by_channel, SensorFault(FaultCode.BYPASSED))
    results = _select_current_results(draft.latest_results, streams, faults)
    data_times_s = [source.next_time_s for source in sources]
    last_received_times_s = [source.last_received_time_s for source in sources]
    channels = [name for source in sources for name in source.channels]
    if arrivals := transient.arrival_stream:
        data_times_s.append(arrivals.data_time_s)
        last_received_times_s.append(arrivals.heard_s)
        channels.append(ARRIVAL_CHANNEL)
        if not sources:  # tip timing needs no baseline, and gives the only verdict
            draft.learned_fraction = None
            results = [draft.arrival_result] if draft.arrival_result and not faults else []
    health_indices = [result.evidence for result in results if math.isfinite(result.evidence)]
    condition, reason = _classify_condition(alarm_manager.events, results, faults, draft)
    return RigStatus(
        rig=alarm_manager.rig,
        article=alarm_manager.article,
        condition=condition,
        reason=reason,
        speed=transient.speed,
        data_time_s=max(data_times_s, default=None),
        heard_s=max(last_received_times_s, default=0.0) or None,
        evidence=max(health_indices, default=None),
        learned_fraction=draft.learned_fraction,
        channels=dict.fromkeys(channels, "") | {name: str(fault) for name, fault in faults.items()},
        units={
            name: streams.preprocessor.get_channel(name).unit or source.unit
            for source in sources
            for name in source.channels
        },
        alarms=alarm_manager.events,
        damage=draft.damage,
        gaps=transient.windower.gap_count,
        repeats=transient.windower.duplicate_count,
        baseline=state.persistent.article.baseline_name,
        bypasses={name: bypass.end_s for name, bypass in bypasses.by_channel.items()},
        notices=(*bypasses.describe_bypasses(transient.windower.now_s), *draft.notices),
    )


def _select_current_results(
    results: Mapping[str, LatestResult], streams: RigStreams, faults: Mapping[str, SensorFault]
) -> list[LatestResult]:
    """Return the results of the clocks that still have a working sensor."""
    return [
        results[clock.name]
        for clock in streams.clocks
        if clock.name in results
        and any(name not in faults for name in clock.channels)
        and not all(streams.windower.is_overdue(clock, source) for source in clock.sources)
    ]


def _classify_condition(
    alarms: Sequence[AlarmEvent],
    results: Sequence[LatestResult],
    faults: Mapping[str, SensorFault],
    draft: StatusDraft,
) -> tuple[Condition, str]:
    alarms = sorted(alarms, key=lambda alarm: alarm.level != "critical")
    if rotor_alarm := next((alarm for alarm in alarms if alarm.kind in ROTOR_KINDS), None):
        return "alarmed", rotor_alarm.message
    if not results:
        return "unknown", describe_faults(faults) or "waiting for a window of data"
    if draft.learned_fraction is not None:
        return "learning", draft.learning_description
    evaluated = next((r for r in results if r.verdict in ("healthy", "changed")), None)
    if evaluated is None:
        return "unknown", results[0].reason
    if alarm := next((a for a in alarms if a.state == "raised" or a.kind == "change"), None):
        return "alarmed", alarm.message
    excluded = f"; left out: {describe_faults(faults)}" if faults else ""
    return "healthy", evaluated.reason + excluded
