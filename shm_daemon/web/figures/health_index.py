"""The health index ("evidence") against its threshold over time, with the speed beneath."""

import numpy as np

from shm_daemon.records.arrays import Array
from shm_daemon.web.figures import style
from shm_daemon.web.figures.style import make_axis, make_figure, make_line, to_list
from shm_daemon.web.formatting import TimeZone
from shm_daemon.web.panels import Json, Panel, PanelContext

_TITLE = "Evidence of damage"
_POINT_COUNT = 600
"""About one for each pixel of the time axis."""
_MIN_GAP_MEDIAN_STEPS, _MIN_GAP_INTERVALS = 4, 2
"""A step between points is a gap if it exceeds both: times the median step, and times the
interval that a point covers. Empirical."""
_MAX_ALARM_LEAD_S = 300
"""A limit alarm precedes the end of its window. One that leads by more is outside the range."""
_STEADY_SPEED_TOLERANCE = 0.02
"""Relative. A smaller variation is jitter, which should not fill the speed axis. Empirical."""


def make_panels(context: PanelContext) -> list[Panel]:
    """Plot the selected range's health index, unevaluated windows, rotor alarms and speed."""
    trend = context.history.read_trend(context.selected_range, _POINT_COUNT)
    if not trend:
        return [Panel("evidence", _TITLE, "No window in this time.")]
    time_zone = context.time_zone
    table = _insert_gap_rows(np.array(trend, float))  # None becomes NaN
    times_s, durations_s, minima, maxima, min_rpm, max_rpm, _, _ = table.T
    times = time_zone.format_timestamps(times_s)
    minima, maxima = minima.clip(*style.EVIDENCE_RANGE), maxima.clip(*style.EVIDENCE_RANGE)
    compared_traces = _make_compared_traces(context)
    values = [*maxima, 1, *(value for trace in compared_traces for value in trace["y"])]
    axis_min, axis_max = min(np.nanmin(values) / 2, 0.2), 2.5 * np.nanmax(values)
    threshold = make_line("Threshold", [times[0], times[-1]], [1, 1], style.RED, dash="6,4")
    traces = [
        *_make_envelope("Evidence", times, minima, maxima, style.BLUE, "y"),
        threshold | {"hoverinfo": "skip"},
        *compared_traces,
    ]
    # A click on a point sets the page's cursor to the end of its interval.
    traces[1]["customdata"] = to_list(times_s + durations_s - 1e-3, 3)
    if unevaluated_s := [point.time_s for point in trend if point.max_health_index is None]:
        marker = {"symbol": "line-ns-open", "color": style.PALE_GREY, "size": 9}
        y = 1.25 * axis_min
        traces.append(_make_markers("Not evaluated", unevaluated_s, y, marker, time_zone))
    changed = [point for point in trend if point.changed_count and not point.damaged_count]
    damaged = [point for point in trend if point.damaged_count]
    for name, points, marker in (
        ("Changed", changed, {"symbol": "circle-open", "color": style.AMBER, "size": 7}),
        ("Damaged", damaged, {"symbol": "square", "color": style.RED, "size": 5}),
    ):
        if points:
            verdict_times_s = [point.time_s for point in points]
            traces.append(_make_markers(name, verdict_times_s, 1.6 * axis_min, marker, time_zone))
    max_time_s = context.selected_range.end_s + _MAX_ALARM_LEAD_S
    alarms = [event for event in context.raised_alarms if times_s[0] <= event.time <= max_time_s]
    if alarms:
        marker = {"symbol": "triangle-down", "color": style.RED, "size": 11}
        alarm_times_s = [alarm.time for alarm in alarms]
        messages = [style.escape_label(alarm.message) for alarm in alarms]
        traces.append(
            _make_markers("Alarm", alarm_times_s, axis_max / 1.35, marker, time_zone)
            | {"text": messages, "hoverinfo": "x+text", "customdata": alarm_times_s}
        )
    layout: Json = {
        "xaxis": style.make_time_axis(time_zone),
        "yaxis": style.make_evidence_axis(axis_min, axis_max),
    }
    if context.cursor_s is not None and times_s[0] <= context.cursor_s <= max_time_s:
        (cursor,) = time_zone.format_timestamps([context.cursor_s])
        position = {"x0": cursor, "x1": cursor, "yref": "paper", "y0": 0, "y1": 1}
        layout["shapes"] = [position | {"type": "line", "line": {"width": 1.5}}]
    if np.isfinite(max_rpm).any():
        traces += _make_envelope("Speed", times, min_rpm, max_rpm, style.GREY, "y2")
        layout["xaxis"]["anchor"] = "y2"
        layout["yaxis"]["domain"] = [0.32, 1]
        layout["yaxis2"] = _make_speed_axis(max_rpm)
    caption = (
        "From 1, the spectra differ from the baseline: they are changed, or damaged if the change "
        "has a signature of damage. Each point is the maximum of its interval."
    )
    if compared := context.compared_range:
        caption += (
            f" {compared.article} is shifted so that both tests begin together."
            if compared_traces
            else f" {compared.article} has no evidence at this time into its test."
        )
    if alarms and not changed and not damaged:
        caption += " The marked alarms come from other analyses, not from this evidence."
    return [Panel("evidence", _TITLE, caption, make_figure(traces, showlegend=True, **layout))]


def _make_compared_traces(context: PanelContext) -> list[Json]:
    """Return the compared article's health index at the same time into its test, if it has any.

    Up to the present, the rest of that test is shown too, as far ahead as the range is long.
    """
    if not (compared := context.compared_range):
        return []
    _, start_s, end_s, is_at_end = context.selected_range
    shift_s = context.article_range.start_s - compared.start_s
    end_s += (end_s - start_s) * is_at_end
    shifted_range = compared._replace(start_s=start_s - shift_s, end_s=end_s - shift_s)
    trend = context.history.read_trend(shifted_range, _POINT_COUNT)
    if all(point.max_health_index is None for point in trend):
        return []
    times_s, _, _, maxima, *_ = _insert_gap_rows(np.array(trend, float)).T
    times = context.time_zone.format_timestamps(times_s + shift_s)
    values = to_list(maxima.clip(*style.EVIDENCE_RANGE), 3)
    return [style.make_compared_line(compared.article, times, values) | {"hoverinfo": "skip"}]


def _insert_gap_rows(table: Array) -> Array:
    """Insert a row of NaN into `table` [point, `TrendPoint` field] at each gap, to break lines."""
    times_s, durations_s = table[:, 0], table[:, 1]
    steps_s = np.diff(times_s)
    if not len(steps_s):
        return table
    max_steps_s = np.maximum(
        _MIN_GAP_MEDIAN_STEPS * np.median(steps_s), _MIN_GAP_INTERVALS * durations_s[:-1]
    )
    gap_indices = np.flatnonzero(steps_s > max_steps_s)
    gap_rows = np.full((len(gap_indices), table.shape[1]), np.nan)
    gap_rows[:, 0] = times_s[gap_indices] + steps_s[gap_indices] / 2
    return np.insert(table, gap_indices + 1, gap_rows, axis=0)


def _make_envelope(
    name: str, times: list[str], minima: Array, maxima: Array, color: str, y_axis: str
) -> list[Json]:
    """Return a line through `maxima` [point], and error bars down to `minima` [point]."""
    is_finite = np.pad(np.isfinite(maxima), 1)
    is_isolated = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]  # a line would not show these
    error_bars = {
        "array": [0] * len(times),
        "arrayminus": to_list(maxima - minima, 3),
        "symmetric": False,
        "width": 0,
        "thickness": 1.5,
        "color": style.PALE_BLUE,
    }
    line = make_line(name, times, to_list(maxima, 3), color)
    line |= {"yaxis": y_axis, "showlegend": False}
    sizes = (5 * is_isolated).tolist()
    marker = {"size": sizes, "color": color, "opacity": 1, "line": {"width": 0}}
    return [
        line | {"mode": "none", "error_y": error_bars, "hoverinfo": "skip"},
        line | {"mode": "lines+markers", "marker": marker} if is_isolated.any() else line,
    ]


def _make_markers(
    name: str, times_s: list[float], y: float, marker: Json, time_zone: TimeZone
) -> Json:
    """Return a trace with a `marker` at each of `times_s`, all at the height `y`."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": time_zone.format_timestamps(times_s),
        "y": [float(y)] * len(times_s),
        "marker": marker,
        "hoverinfo": "x+name",
    }


def _make_speed_axis(rpm: Array) -> Json:
    """Return an axis with ticks at the extremes of `rpm` [point], or one tick if it is steady."""
    min_rpm, max_rpm = float(np.nanmin(rpm)), float(np.nanmax(rpm))
    is_steady = min_rpm > (1 - _STEADY_SPEED_TOLERANCE) * max_rpm
    margin = _STEADY_SPEED_TOLERANCE / 2
    return make_axis(
        "Speed (rpm)",
        domain=[0, 0.22],
        autorangeoptions={"include": [(1 - margin) * min_rpm, (1 + margin) * max_rpm]},
        tickvals=[round(max_rpm)] if is_steady else [round(min_rpm), round(max_rpm)],
        tickformat="d",
    )
