"""The panels that are tables: sensors, alarms and the logbook."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.faults import FaultCode
from shm_daemon.records.results import LogEntry
from shm_daemon.storage.queries import ChannelResult, TimedRecord
from shm_daemon.web.formatting import MISSING_VALUE, TimeZone, format_number, truncate_text
from shm_daemon.web.panels import Panel, Table, TableRow

_STATISTIC_COLUMNS = ["Evidence (× threshold)", "RMS", "Peak", "KL (bits)", "KS"]
_ALARM_ID = re.compile(r"\b[0-9a-f]{12}\b")
_MAX_QUOTED_MESSAGE_LENGTH = 80
"""In characters. The Alarms panel has the entire message."""


def make_sensors_panel(
    results: Mapping[str, ChannelResult],
    faults: Mapping[str, str] | None,
    units: Mapping[str, str],
    time_zone: TimeZone,
) -> Panel:
    """List each channel's state and last statistics: faulty channels first, then changed ones.

    `faults` is `RigStatus.channels`, which also covers timeouts and the tach. It is None for an
    article that is no longer mounted.
    """
    faulty_rows: list[TableRow] = []
    changed_rows: list[TableRow] = []
    other_rows: list[TableRow] = []
    for name in dict.fromkeys([*results, *(faults or ())]):
        result = results.get(name)
        fault = "" if faults is None else faults.get(name, "no longer received")
        if result and not fault:
            fault = result.detection.faults.get(name, "")
        if fault == FaultCode.BYPASSED.template:
            group, state = faulty_rows, "Bypassed"
        elif fault:
            group, state = faulty_rows, f"Fault: {fault}"
        elif result is None or math.isnan(result.health_index):
            group, state = other_rows, "Working, not evaluated"
        elif result.is_changed:
            group, state = changed_rows, "Working, changed"
        else:
            group, state = other_rows, "Working"
        cells = [name, state, *_format_channel_result(result, units.get(name, ""), time_zone)]
        group.append(TableRow(cells, flagged=group is not other_rows, key=name if result else ""))
    rows = faulty_rows + changed_rows + other_rows
    if not rows:
        return Panel("sensors", "Sensors", "No channel has sent data yet.")
    caption = f"{len(rows) - len(faulty_rows)} of {len(rows)} working."
    header = ["Channel", "State", *_STATISTIC_COLUMNS, f"Window ({time_zone.name})"]
    return Panel("sensors", "Sensors", caption, table=Table(header, rows))


def _format_channel_result(
    result: ChannelResult | None, unit: str, time_zone: TimeZone
) -> list[str]:
    """Return the cells of `_STATISTIC_COLUMNS`, and the window's time."""
    if result is None:
        return [MISSING_VALUE] * (len(_STATISTIC_COLUMNS) + 1)
    time_s, detection, index = result
    return [
        format_number(result.health_index, 2),
        f"{format_number(detection.rms[index])} {unit}".strip(),
        f"{format_number(detection.peak[index])} {unit}".strip(),
        format_number(detection.kl[index], 2),
        format_number(detection.ks[index], 2),
        time_zone.format_time(time_s),
    ]


def make_alarms_panel(
    events: Sequence[AlarmEvent], captured_alarm_ids: Collection[str], time_zone: TimeZone
) -> Panel:
    """List each alarm with its state changes, the newest first. `events` are in arrival order."""
    events_by_id: dict[str, list[AlarmEvent]] = {}
    for event in events:
        events_by_id.setdefault(event.id, []).append(event)
    rows = []
    for alarm_id, alarm_events in reversed(events_by_id.items()):
        first, last = alarm_events[0], alarm_events[-1]
        includes_start = first.state == "raised"  # or else `events` begin after it
        transitions = alarm_events[1:] if includes_start else alarm_events
        cells = [
            time_zone.format_time(first.time) if includes_start else "Earlier",
            f"{first.kind}, {last.level}",
            first.message,
            "\n".join(_format_transition(event, time_zone) for event in transitions) or "Open",
            alarm_id,
        ]
        key = alarm_id if alarm_id in captured_alarm_ids else ""
        rows.append(
            TableRow(cells, last.state != "cleared", key, first.time if includes_start else None)
        )
    if not rows:
        return Panel("alarms", "Alarms", "None for this article.")
    caption = f"{sum(row.flagged for row in rows)} open of the {len(rows)} listed."
    if any(row.key for row in rows):
        caption += " An underlined id downloads the signal around its alarm."
    header = [f"Raised ({time_zone.name})", "Kind", "Message", "Since then", "Id"]
    return Panel("alarms", "Alarms", caption, table=Table(header, rows))


def _format_transition(event: AlarmEvent, time_zone: TimeZone) -> str:
    """Describe one state change of an alarm: when, by whom and with what comment."""
    text = f"{event.state.capitalize()} {time_zone.format_time(event.time)}"
    if event.by:
        text += f" by {event.by}"
    detail = event.message if event.state == "raised" else event.comment
    return f"{text}: {detail}" if detail else text


def make_logbook_panel(
    entries: Sequence[TimedRecord[LogEntry]], events: Sequence[AlarmEvent], time_zone: TimeZone
) -> Panel:
    """List `entries`, which are in arrival order, the newest first. `events` explain alarm ids."""
    events_by_id = {event.id: event for event in reversed(events)}

    def describe_alarm(match: re.Match[str]) -> str:
        if (event := events_by_id.get(match[0])) is None:
            return match[0]
        message = truncate_text(event.message, _MAX_QUOTED_MESSAGE_LENGTH)
        return f"{event.id} [{event.level} {event.kind}: {message}]"

    rows = []
    for time_s, entry in reversed(entries):
        message = _ALARM_ID.sub(describe_alarm, entry.message)
        rows.append(TableRow([time_zone.format_time(time_s), entry.subject, message, entry.by]))
    if not rows:
        return Panel("logbook", "Logbook", "No entry yet.")
    header = [f"Time ({time_zone.name})", "About", "Entry", "By"]
    return Panel("logbook", "Logbook", "The newest first.", table=Table(header, rows))
