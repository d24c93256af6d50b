"""The modal trend: frequency shift over time, and frequency and damping by dwell."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from shm_daemon.records.modes import DwellModes, Mode
from shm_daemon.storage.queries import TimedRecord
from shm_daemon.web.figures import style
from shm_daemon.web.figures.style import make_axis, make_figure, make_line
from shm_daemon.web.formatting import MISSING_VALUE, TimeZone
from shm_daemon.web.panels import Json, Panel, PanelContext, Table, TableRow

_MAX_TREND_RECORDS = 200
_MAX_LIVE_RECORDS = 400
"""Over four hours of dwells. It bounds the cost of a refresh; the report reads all."""
_MAX_MODES = 10
"""More cannot be told apart in one figure."""
_MIN_SIGNIFICANT_Z_SCORE = 4
_COLORS = (style.BLUE, "#c25e00", "#1b7048", style.PURPLE, style.GREY)
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x")
"""With `_COLORS`, whose count is coprime, they distinguish the modes."""
_ERROR_BARS = "Error bars: ±1 standard error."

type _Timed = TimedRecord[DwellModes]
type _Quantity = Callable[[Mode], tuple[float | None, float | None]]
"""Returns a mode's plotted value and its standard error."""


def make_panels(context: PanelContext) -> list[Panel]:
    """Return the article's modal trend, if any dwell has given one."""
    history, max_count = context.history, _MAX_LIVE_RECORDS if context.live_status else None
    records = history.read_last_records(context.article_range.article, DwellModes, max_count)
    if not records:
        return []
    dwells = list({timed.record.dwell: timed for timed in records}.values())  # the last of each
    numbers, note = _select_modes(dwells)
    trend = history.sample_records(context.selected_range, DwellModes, _MAX_TREND_RECORDS)
    frequency_caption = f"The last estimate of each dwell. Most modes stiffen with speed.{note}"
    frequency_figure = _plot_by_dwell(dwells, numbers, "Frequency (Hz)", lambda m: (m.hz, m.hz_std))
    damping_figure = _plot_by_dwell(
        dwells,
        numbers,
        "Damping ratio (%)",
        lambda m: _to_percent(m.damping_ratio, m.damping_ratio_std),
    )
    return [
        _make_shift_panel(trend, numbers, context.time_zone),
        Panel("mode-frequency", "Frequency by dwell", frequency_caption, frequency_figure),
        Panel("mode-damping", "Damping by dwell", _ERROR_BARS, damping_figure),
        _make_table_panel(dwells, numbers, context.time_zone),
    ]


def _select_modes(dwells: Sequence[_Timed]) -> tuple[list[int], str]:
    """Return the numbers of the modes to display, and a sentence if others are left out."""
    z_scores: dict[int, float] = {}
    for mode in (mode for _, record in dwells for mode in record.modes):
        z_scores[mode.mode] = max(z_scores.get(mode.mode, 0), _compute_z_score(mode))
    numbers = sorted(sorted(z_scores, key=lambda number: -z_scores[number])[:_MAX_MODES])
    note = f" Of {len(z_scores)} modes, the {_MAX_MODES} with the clearest shifts are shown."
    return numbers, note if len(z_scores) > _MAX_MODES else ""


def _compute_z_score(mode: Mode) -> float:
    """Return the size of the frequency shift in standard errors; 0 if there is none."""
    return abs(mode.frequency_shift or 0) / (mode.frequency_shift_std or 1)


def _to_percent(value: float | None, std: float | None) -> tuple[float | None, float | None]:
    return (None, None) if value is None or std is None else (100 * value, 100 * std)


def _make_shift_panel(trend: Sequence[_Timed], numbers: list[int], time_zone: TimeZone) -> Panel:
    """Plot each mode's shift against time, wherever the baseline has a value."""
    title = "Frequency shift"
    if all(mode.frequency_shift is None for _, record in trend for mode in record.modes):
        return Panel("mode-shift", title, "The baseline has no dwell at this interval's speeds.")
    times = time_zone.format_timestamps([time_s for time_s, _ in trend])
    traces = _make_traces(
        trend, times, numbers, lambda m: _to_percent(m.frequency_shift, m.frequency_shift_std)
    )
    for trace in traces:
        trace["error_y"]["visible"] = False  # successive estimates show the scatter themselves
        trace["marker"]["size"] = 5
    figure = make_figure(
        traces,
        xaxis=style.make_time_axis(time_zone),
        yaxis=make_axis("Shift (%)", zeroline=True, zerolinecolor=style.AXIS_COLOR),
        legend=_make_legend(),
    )
    caption = "Against the baseline at the same speed, so speeds that it lacks are blank."
    return Panel("mode-shift", title, caption, figure)


def _plot_by_dwell(
    dwells: Sequence[_Timed], numbers: list[int], title: str, quantity: _Quantity
) -> Json:
    """Plot `quantity` against the dwell's number, which is labelled with its speed."""
    labels = [
        f"{record.dwell}<br>{record.rpm:,.0f}" if record.rpm else str(record.dwell)
        for _, record in dwells
    ]
    x_title = "Dwell (number, rpm)" if dwells[-1].record.rpm else "Dwell (number)"
    return make_figure(
        _make_traces(dwells, labels, numbers, quantity),
        xaxis=make_axis(x_title, type="category", tickangle=0, nticks=9),
        yaxis=make_axis(title, rangemode="tozero"),
        legend=_make_legend(),
    )


def _make_legend() -> Json:
    title = {"text": "Mode", "font": style.AXIS_FONT}
    return {"title": title, "x": 1.01, "y": 1, "tracegroupgap": 0}


def _make_traces(
    records: Sequence[_Timed], x: list[str], numbers: list[int], quantity: _Quantity
) -> list[Json]:
    """Return a trace of `quantity` for each mode of `numbers`, blank where it was not found."""
    modes_by_number = [_index_modes(record) for _, record in records]
    traces = []
    for number, color, symbol in zip(numbers, cycle(_COLORS), cycle(_SYMBOLS)):
        values = [quantity(m[number]) if number in m else (None, None) for m in modes_by_number]
        y, errors = zip(*values, strict=True)
        trace = make_line(str(number), x, y, color, width=1) | {
            "mode": "lines+markers",
            "marker": {"symbol": symbol, "size": 7},
            "error_y": {"array": errors, "thickness": 1, "width": 2},
            "hovertemplate": f"Mode {number}: %{{y:.5~g}}<extra></extra>",
        }
        traces.append(trace)
    return traces


def _index_modes(record: DwellModes) -> Mapping[int, Mode]:
    return {mode.mode: mode for mode in record.modes}


def _make_table_panel(dwells: Sequence[_Timed], numbers: list[int], time_zone: TimeZone) -> Panel:
    """Tabulate the last estimate of each dwell, in the order of the test."""
    rows = []
    for time_s, record in dwells:
        modes = _index_modes(record)
        speed = f", {record.rpm:,.0f} rpm" if record.rpm else ""
        label = f"{record.dwell}{speed}\n{time_zone.format_time(time_s)}"
        cells = [_format_mode(modes[n]) if n in modes else MISSING_VALUE for n in numbers]
        has_fallen = any(
            (mode.frequency_shift or 0) < 0 and _compute_z_score(mode) > _MIN_SIGNIFICANT_Z_SCORE
            for mode in record.modes
        )
        rows.append(TableRow([label, *cells], flagged=has_fallen))
    caption = (
        "Frequency in Hz, damping ratio ζ, and shift Δ from the baseline, each ± its standard "
        f"error. Marked: a frequency has fallen by over {_MIN_SIGNIFICANT_Z_SCORE} standard errors."
    )
    header = ["Dwell", *(f"Mode {number}" for number in numbers)]
    return Panel("modes", "Modes by dwell", caption, table=Table(header, rows))


def _format_mode(mode: Mode) -> str:
    """Format a table cell. The frequency's last digit is the second of its standard error."""
    decimals = max(1 - math.floor(math.log10(mode.hz_std)), 0)
    lines = [
        f"{mode.hz:.{decimals}f} ±{mode.hz_std:.{decimals}f}",
        f"ζ {100 * mode.damping_ratio:.2f} ±{mode.damping_ratio_std:.2%}",
    ]
    if mode.frequency_shift is not None:
        lines.append(f"Δ {100 * mode.frequency_shift:+.2f} ±{mode.frequency_shift_std:.2%}")
    return "\n".join(lines)
