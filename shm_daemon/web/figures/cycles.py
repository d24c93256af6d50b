"""The 1X vector's change by speed cycle: its trend with the projection, and its track."""

import math
from collections.abc import Sequence

from shm_daemon.records.cycles import Cycle
from shm_daemon.storage.queries import History, TimeRange
from shm_daemon.web.figures import style
from shm_daemon.web.figures.style import make_axis, make_figure, make_line
from shm_daemon.web.panels import Json, Panel, PanelContext

_MAX_SAMPLED_CYCLES, _LATEST_CYCLES = 512, 64
"""Over the entire test, and in addition at its end, where a crack grows fastest."""
_MIN_AXIS_PERCENT = 5.0
"""So that a healthy rotor's scatter does not fill the plot."""
_MAX_PROJECTION_FACTOR = 2.0
"""The cycle axis extends to at most this many times the cycles so far."""


def make_panels(context: PanelContext) -> list[Panel]:
    """Return the trend and the track over the entire test; none if the rig has not cycled."""
    cycles = _read_cycles(context.history, context.article_range)
    if len(cycles) < 2:
        return []
    trend_figure, track_figure = _make_trend_figure(cycles), _make_track_figure(cycles)
    if compared := context.compared_range:
        compared_cycles = _read_cycles(context.history.limit_to(math.inf), compared)
        _overlay_trend(trend_figure, compared.article, compared_cycles)
    caption = (
        "The change of the 1X vector at top speed. Older cycles are paler. "
        "Thermal bow wanders and returns; a crack moves away in one direction."
    )
    return [
        Panel("cycles", "Trend by cycle", describe_cycle(cycles[-1]), trend_figure),
        Panel("cycle-track", "1X track", caption, track_figure),
    ]


def _read_cycles(history: History, article_range: TimeRange) -> list[Cycle]:
    """Return a sample of the cycles that have a change, with all of the latest, by number."""
    latest = history.read_last_records(article_range.article, Cycle, _LATEST_CYCLES)
    sampled = history.sample_records(article_range, Cycle, _MAX_SAMPLED_CYCLES) if latest else []
    by_number = {cycle.number: cycle for _, cycle in (*sampled, *latest) if cycle.change}
    return [by_number[number] for number in sorted(by_number)]


def _overlay_trend(figure: Json, article: str, cycles: Sequence[Cycle]) -> None:
    """Add another `article`'s `cycles` to the trend `figure`, and extend its axes to them."""
    if cycles:
        numbers = [cycle.number for cycle in cycles]
        changes = [round(100 * (cycle.vector_change or 0), 2) for cycle in cycles]
        figure["data"].append(style.make_compared_line(article, numbers, changes))
        for axis, maximum in ("xaxis", 1.02 * numbers[-1]), ("yaxis", 1.08 * max(changes)):
            axis_range = figure["layout"][axis]["range"]
            axis_range[1] = max(axis_range[1], maximum)


def describe_cycle(cycle: Cycle) -> str:
    text = f"Cycle {cycle.number:,}: the 1X vector has changed by {cycle.vector_change:.1%}."
    if not cycle.projection:
        is_evaluated = cycle.crack_indication is not None
        return (
            f"{text} {'There is no trend to project.' if is_evaluated else 'It is being learned.'}"
        )
    limit, median, low, high = cycle.projection[-1]
    if not median:
        return f"{text} It has reached the limit of {limit:.0%}."
    return (
        f"{text} It reaches {limit:.0%} in about {median:,.0f} cycles (90% interval: {low:,.0f} to "
        f"{high:,.0f}). This extrapolates to a limit, and does not predict a burst."
    )


def _make_trend_figure(cycles: Sequence[Cycle]) -> Json:
    """Plot the change and its crack indication against the cycle, and the latest projection."""
    numbers, latest = [cycle.number for cycle in cycles], cycles[-1]
    changes = [_convert_to_percent(cycle.vector_change) for cycle in cycles]
    indications = [_convert_to_percent(cycle.crack_indication) for cycle in cycles]
    traces = [
        make_line("1X change", numbers, changes) | {"mode": "markers", "marker": {"size": 4}},
        make_line("Crack indication", numbers, indications, style.TEXT_COLOR, width=1.2),
    ]
    max_percent, last_number = max(_MIN_AXIS_PERCENT, *filter(None, changes)), float(latest.number)
    if latest.projection:
        limit_percent = 100 * latest.projection[-1].vector_change
        last_number += latest.projection[-1].cycles_high
        last_number = min(last_number, _MAX_PROJECTION_FACTOR * latest.number)
        max_percent = max(max_percent, limit_percent)
        traces += _make_projection_traces(latest)
        limit_line = make_line(
            "Limit", [0, 2 * last_number], [limit_percent] * 2, style.RED, width=1
        )
        traces.append(limit_line | {"hoverinfo": "y"})
    return make_figure(
        traces,
        xaxis=make_axis("Cycle", range=[numbers[0] - 1, 1.02 * last_number + 1]),
        yaxis=make_axis("Change (% of healthy 1X)", range=[0, 1.08 * max_percent]),
        legend={"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
    )


def _make_projection_traces(cycle: Cycle) -> list[Json]:
    """Return the median and the 90% band from `cycle` to the limit; none if it is reached."""
    if not cycle.projection[-1].cycles:
        return []
    levels, *quantiles = zip((cycle.vector_change, 0, 0, 0), *cycle.projection, strict=True)
    percents = list(map(_convert_to_percent, levels))
    median, low, high = ([cycle.number + count for count in counts] for counts in quantiles)
    band = make_line("90% interval", low + high[::-1], percents + percents[::-1], width=0)
    return [
        band | {"fill": "toself", "fillcolor": style.PALE_BLUE, "hoverinfo": "skip"},
        make_line("Projection", median, percents, dash="dash"),
    ]


def _make_track_figure(cycles: Sequence[Cycle]) -> Json:
    """Plot the change in the plane whose x axis is the healthy vector's direction."""
    x, y = ([_convert_to_percent(c.change and c.change[i]) for c in cycles] for i in (0, 1))
    radius = 1.1 * max(_MIN_AXIS_PERCENT, *(100 * (c.vector_change or 0) for c in cycles))
    opacities = [round(0.15 + 0.75 * cycle.number / cycles[-1].number, 2) for cycle in cycles]
    points = {
        "mode": "markers",
        "text": [f"cycle {cycle.number}" for cycle in cycles],
        "hoverinfo": "x+y+text",
        "marker": {"color": style.BLUE, "size": 5, "opacity": opacities},
    }
    diamond = {"symbol": "diamond", "color": style.TEXT_COLOR, "size": 11}
    axis = {"range": [-radius, radius], "zeroline": True, "zerolinecolor": style.AXIS_COLOR}
    return make_figure(
        [
            make_line("Cycles", x, y) | points,
            make_line("Latest", x[-1:], y[-1:]) | {"mode": "markers", "marker": diamond},
        ],
        xaxis=make_axis("Along the healthy vector (%)", **axis),
        yaxis=make_axis("90° ahead of it (%)", scaleanchor="x", **axis),
    )


def _convert_to_percent(fraction: float | None) -> float | None:
    return None if fraction is None else round(100 * fraction, 2)
