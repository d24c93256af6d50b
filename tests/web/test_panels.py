"""What the panels show of a store with known contents."""

import itertools
import math

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shm_daemon.records.cycles import Cycle
from shm_daemon.records.damage import DamageState
from shm_daemon.records.mistuning import BladeResponse
from shm_daemon.records.results import LogEntry
from shm_daemon.records.spectrum import Spectrum
from shm_daemon.storage.queries import History, TimeRange
from shm_daemon.storage.store import Store
from shm_daemon.web.figures.spectra import extract_channel_spectrum
from shm_daemon.web.formatting import TimeZone
from shm_daemon.web.selection import Selection
from shm_daemon.web.view import make_live_view
from tests.web import fixtures
from tests.web.fixtures import ARTICLE, START_S, make_result, make_window_results

CHANNELS = ("a", "b", "c")
UTC = TimeZone()


def make_view(
    history, channel=None, span_s=math.inf, time_zone=UTC, channels=CHANNELS, query=None, **fields
):
    """Return the view as the browser decodes it, and also each panel by its id."""
    status = fixtures.make_status(channels, **fields)
    selection = Selection(channel=channel, span_s=span_s, **query or {})
    view = make_live_view(history, status, selection, time_zone, captured_alarm_ids=["a1"])
    document = msgspec.json.decode(msgspec.json.encode(view))
    return document | {panel["id"]: panel for panel in document["panels"]}


def find_trace(panel, name):
    return [trace for trace in panel["figure"]["data"] if trace.get("name") == name][-1]


def store_windows(store, times_s, **options):
    store.commit(
        result for time_s in times_s for result in make_window_results(time_s, CHANNELS, **options)
    )


def test_empty_store_gives_only_captions(history):
    view = make_view(history, channels=())
    assert view["channel"] is None
    assert all(p["caption"] and not p["figure"] and not p["table"] for p in view["panels"])


def test_every_axis_has_a_unit(store, history):
    store_windows(store, range(20))
    store.commit(
        [make_result(19, fixtures.make_damage_state(2)), make_result(19, fixtures.make_mistuning())]
    )
    figures = [
        p["figure"]
        for p in make_view(history, damage=fixtures.make_damage_state(2))["panels"]
        if p["figure"]
    ]
    assert len(figures) == 10
    for figure in figures:
        for name, axis in figure["layout"].items():
            if "axis" in name and axis.get("visible", True):
                assert axis["title"]["text"].endswith(")")


def test_changed_channel_is_displayed_with_its_band(store, history):
    store_windows(store, [0, 1], evidence=5.0)
    view = make_view(history)
    assert view["channel"] == "c"
    assert set(find_trace(view["spectrum"], "Baseline")["y"]) == {-40.5}
    (band,) = view["spectrum"]["figure"]["layout"]["shapes"]
    assert (band["x0"], band["x1"]) == (380, 420)
    assert not make_view(history, "a")["spectrum"]["figure"]["layout"]["shapes"]
    assert make_view(history, "no such channel")["channel"] == "c"


def test_previous_channel_is_retained_until_another_ranks_higher(store, history):
    def select_channel(time_s, **fields):
        store.commit([make_result(time_s, fixtures.make_detection(CHANNELS, **fields))])
        status = fixtures.make_status(CHANNELS)
        return make_live_view(history, status, Selection(previous_channel="b"), UTC).channel

    assert select_channel(0) == "b"
    assert select_channel(1, faults={"b": "flat"}) == "a"
    assert select_channel(2, evidence=3.0) == "c"


def test_page_opens_on_cracked_blade(store, history):
    channels = [f"blade{number:02}" for number in range(1, 19)]
    store.commit([*make_window_results(0, channels), make_result(0, fixtures.make_mistuning())])
    alarms = (fixtures.make_blade_alarm_result(0, 5, "blade05").record,)
    assert make_view(history, channels=channels, alarms=alarms)["channel"] == "blade05"


def test_changed_and_damaged_windows_have_separate_markers(store, history):
    for time_s, verdict in enumerate(["changed", "changed", "damaged"]):
        store.commit([make_result(time_s, fixtures.make_detection(CHANNELS, 2.0, verdict=verdict))])
    panel = make_view(history)["evidence"]
    assert [len(find_trace(panel, name)["x"]) for name in ("Changed", "Damaged")] == [2, 1]


def test_evidence_by_channel_names_greatest_and_merges_others(store, history):
    for time_s, evidence in enumerate([0.3, 5.0]):
        store.commit(make_window_results(time_s, list("abcdef"), evidence))
    traces = make_view(history)["channel-evidence"]["figure"]["data"]
    assert [trace["name"] for trace in traces] == ["f", "a", "b", "c", "Greatest of 2 more"]
    assert (traces[0]["y"], traces[-1]["y"]) == ([0.3, 5], [0.03, 0.5])


def test_outage_spans_its_sensor_alarm(store, history):
    store_windows(store, range(20))
    assert "outages" not in make_view(history)
    fields = {"kind": "sensor", "subject": "b", "details": {"channels": {"b": "flat"}}}
    for time_s, state, alarm_id in (3, "raised", "a1"), (7, "cleared", "a1"), (15, "raised", "a2"):
        store.commit([fixtures.make_alarm_result(time_s, state, id=alarm_id, **fields)])
    times = find_trace(make_view(history)["outages"], "Outage")["x"]
    assert [int(time[17:19]) for time in times if time] == [3, 7, 15, 19]


def test_campbell_diagram_marks_speeds_measured_after_damage(store, history):
    for time_s, rpm in enumerate([3000.0, 4000.0, 5000.0]):
        store_windows(store, [time_s], rpm=rpm)
    assert "changed" not in make_view(history)["campbell"]["caption"]
    store_windows(store, [10], rpm=4000.0, evidence=5.0)
    store.commit([fixtures.make_alarm_result(10)])
    panel = make_view(history)["campbell"]
    assert "mixes two states" in panel["caption"]
    assert [a["x"] for a in panel["figure"]["layout"]["annotations"] if a["text"] == "▼"] == [4000]


@pytest.mark.parametrize("phased", [True, False])
@pytest.mark.parametrize(("amplitude", "is_noise"), [(0.0, True), (10.0, False)])
def test_1x_noise_is_not_captioned_as_measurement(store, history, phased, amplitude, is_noise):
    store_windows(store, [0, 20], rpm=None)
    noise = np.random.default_rng(0).normal(0, math.sqrt(0.5), (20, 2)) @ [1, 1j]
    store.commit(
        make_result(time_s, fixtures.make_orders(CHANNELS, amplitude + value, phased=phased))
        for time_s, value in enumerate(noise)
    )
    assert ("not a measurement" in make_view(history)["vector"]["caption"]) == is_noise


def test_logbook_describes_acknowledged_alarm(store, history):
    entry = LogEntry("command", "acknowledged alarm 0123456789ab: seen", "operator")
    store.commit([fixtures.make_alarm_result(0, id="0123456789ab"), make_result(1, entry)])
    (row,) = make_view(history)["logbook"]["table"]["rows"]
    assert row["cells"][2] == "acknowledged alarm 0123456789ab [critical damage: a crack]: seen"


def test_summary_counts_pruned_windows_once(store, history):
    store_windows(store, range(0, 3000, 100))
    with store.db:
        store.db.execute("DELETE FROM trend WHERE bucket_s < 900 AND start_s < ?", [START_S + 1250])
    assert history.read_article_summary(fixtures.ENTIRE_TEST).window_counts["healthy"] == 30


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4000), min_size=1), st.integers(-10, 4000), st.integers(0, 4000))
def test_summary_counts_windows_in_any_range(tmp_path_factory, times_s, start_s, duration_s):
    with Store(tmp_path_factory.mktemp("store") / "store.sqlite") as store:
        store.commit(make_result(time_s, fixtures.make_detection(["a"])) for time_s in times_s)
        time_range = TimeRange(ARTICLE, START_S + start_s, START_S + start_s + duration_s)
        summary = History(store).read_article_summary(time_range)
    expected_count = sum(start_s <= time_s <= start_s + duration_s for time_s in times_s)
    assert summary.window_counts["healthy"] == expected_count


def test_peak_is_found_in_pruned_trend(store, history):
    store_windows(store, [0], evidence=5.0)
    store_windows(store, [2000, 3000])
    with store.db:
        store.db.execute("DELETE FROM trend WHERE bucket_s < 900 AND start_s < ?", [START_S + 1000])
    assert history.truncate_at_peak(fixtures.ENTIRE_TEST).end_s < START_S + 900


def test_sparse_windows_are_not_outliers(store, history):
    store_windows(store, [0, 1, *range(2 * 86_400, 20 * 86_400, 2 * 86_400)])
    assert history.read_article_range(ARTICLE)[1:3] == (START_S, START_S + 18 * 86_400)


def test_single_window_above_threshold_is_visible_in_a_month(store, history):
    times_s = range(0, 31 * 86_400, 1200)
    store.commit(make_result(time_s, fixtures.make_detection(CHANNELS)) for time_s in times_s)
    store.commit([make_result(1_000_001, fixtures.make_detection(CHANNELS, 42.0))])
    evidence = find_trace(make_view(history)["evidence"], "Evidence")["y"]
    assert max(evidence) == 42
    assert len(evidence) < 700


def test_trend_survives_pruning_of_its_windows(store, history):
    store_windows(store, range(0, 7200, 20))
    with store.db:
        store.db.execute("DELETE FROM trend WHERE bucket_s < 900 AND start_s < ?", [START_S + 5000])
    line = find_trace(make_view(history)["evidence"], "Evidence")
    assert line["x"][0] == "2026-01-01T00:00:00.000"
    assert None not in line["y"]


def test_trend_and_waterfall_are_blank_in_a_gap(store, history):
    store_windows(store, [*range(20), *range(100, 120)])
    view = make_view(history)
    assert find_trace(view["evidence"], "Evidence")["y"] == [0.3] * 20 + [None] + [0.3] * 20
    image = view["waterfall"]["figure"]["data"][0]
    assert [index for index, row in enumerate(image["z"]) if row[0] is None] == [20]
    assert image["y"][20:22] == ["2026-01-01T00:00:19.500", "2026-01-01T00:01:39.500"]


def test_campbell_diagram_retains_short_run_up_for_a_month(store, history):
    for time_s, rpm in enumerate(range(3000, 9000, 20)):
        store.commit(make_window_results(time_s, CHANNELS, rpm=float(rpm)))
    store_windows(store, range(3600, 30 * 86_400, 86_400), rpm=9000.0)
    figure = make_view(history, span_s=600)["campbell"]["figure"]
    image = figure["data"][0]
    edges_rpm = np.array(image["x"])
    ridge_hz = np.array(image["y"])[np.argmax(image["z"], axis=0)]
    assert len(ridge_hz) > 40
    assert ridge_hz == pytest.approx(3 * (edges_rpm[1:] + edges_rpm[:-1]) / 2 / 60, abs=4)
    line = find_trace({"figure": figure}, "2×")
    assert line["y"] == pytest.approx([2 * rpm / 60 for rpm in line["x"]])


def test_vectors_are_grouped_by_speed(store, history):
    store_windows(store, [0, 1], rpm=3000.0)
    store_windows(store, [2, 3, 4])
    panel = make_view(history)["vector"]
    assert [len(find_trace(panel, name)["r"]) for name in ("Other speeds", "This speed")] == [2, 2]
    assert (find_trace(panel, "Latest")["r"], find_trace(panel, "Latest")["theta"]) == ([2], [90])


def test_vector_has_no_phase_without_tach(store, history):
    records = fixtures.make_detection(CHANNELS), fixtures.make_orders(CHANNELS, phased=False)
    store.commit(make_result(0, record) for record in records)
    panel = make_view(history)["vector"]
    assert "polar" not in panel["figure"]["layout"]
    assert find_trace(panel, "1×")["y"] == [2]


def test_mistuning_is_in_percent_with_changed_blade_hatched(store, history):
    mistuning = fixtures.make_mistuning(cracked_blade=5)
    store.commit([make_result(0, mistuning)])
    view = make_view(history)
    bars = view["mistuning"]["figure"]["data"][0]
    assert bars["x"] == list(range(1, 19))
    assert bars["y"] == pytest.approx(100 * mistuning.delta, abs=1e-4)
    assert bars["error_y"]["array"] == [0.1] * 18
    hatches = view["change"]["figure"]["data"][0]["marker"]["pattern"]["shape"]
    assert [blade for blade, hatch in enumerate(hatches, 1) if hatch] == [5]


def test_each_crossing_has_a_history_a_campbell_trace_and_table_rows(store, history):
    rpm, by_blade = np.linspace(9500, 10500, 120), np.linspace(1, 2, 18)
    response = BladeResponse(by_blade, 1e4 + by_blade, 660 + by_blade, by_blade / 1e3, rpm, rpm)
    for time_s, cracked_blade in enumerate((0, 0, 5)):
        record = replace(fixtures.make_mistuning(18, cracked_blade), response=response, unit="mm")
        store.commit(
            make_result(time_s, replace(record, engine_order=order, crossing=f"EO{order}"))
            for order in (4, 15)
        )
    view = make_view(history, data_time_s=None)
    for panel_id in ("blade-history", "blade-history-2"):
        trace = find_trace(view[panel_id], "Blade 5")
        assert trace["y"] == pytest.approx([0.02, 0.02, -0.4], abs=1e-3)
        assert (trace["error_y"]["array"], trace["showlegend"]) == ([0.05] * 3, True)
    assert view["blade-campbell"]["figure"]["data"][2]["y"] == pytest.approx(rpm / 4, abs=0.01)
    flagged = [row["cells"] for row in view["blades"]["table"]["rows"] if row["flagged"]]
    assert flagged == [[name, "18", "2 mm", "10002", "662.0", "0.200"] for name in ("EO4", "EO15")]


def test_caption_omits_worst_blade_if_it_is_unknown(store, history):
    store.commit(
        [make_result(0, replace(fixtures.make_mistuning(), magnification=math.nan, worst_blade=0))]
    )
    assert "responds most" not in make_view(history)["mistuning"]["caption"]


def test_number_rounded_to_100_has_no_exponent(store, history):
    store_windows(store, [0], evidence=99.7)
    assert make_view(history)["sensors"]["table"]["rows"][-1]["cells"][2] == "100"


def test_damage_panel_is_removed_after_reset(store, history):
    store_windows(store, range(3))
    store.commit(make_result(level, fixtures.make_damage_state(level)) for level in range(3))
    view = make_view(history, damage=fixtures.make_damage_state(2))
    assert find_trace(view["damage"], "As known then")["y"] == [0, 1, 2]
    assert view["forecast"]["figure"]["data"][0]["x"] == [70, 25]
    assert "damage" not in make_view(history, damage=None)


def test_unidentified_damage_is_not_plotted_as_level_0(store, history):
    store_windows(store, range(2))
    unidentified = DamageState("library", "unlike the library", 0, 0.0, unlike_library=True)
    store.commit([make_result(0, fixtures.make_damage_state(0)), make_result(1, unidentified)])
    view = make_view(history, damage=unidentified)
    assert find_trace(view["damage"], "As known then")["y"] == [0, None]
    assert find_trace(view["damage"], "Not identified")["x"] == ["2026-01-01T00:00:01.000"]
    assert "not identified" in view["forecast"]["caption"]


def test_timed_out_sensor_is_listed_first_despite_valid_last_window(store, history):
    store_windows(store, [0])
    status = replace(fixtures.make_status(CHANNELS), channels={"a": "", "b": "silent", "c": ""})
    (panel,) = (
        p for p in make_live_view(history, status, Selection(), UTC).panels if p.id == "sensors"
    )
    assert panel.table.rows[0].cells[:2] == ["b", "Fault: silent"]
    assert panel.caption == "2 of 3 working."


def test_channel_removed_from_stream_is_listed_as_faulty(store, history):
    store_windows(store, [0])
    panel = make_view(history, channels=("a", "c"))["sensors"]
    assert panel["table"]["rows"][0]["cells"][:2] == ["b", "Fault: no longer received"]
    assert panel["caption"] == "2 of 3 working."


def test_alarm_without_listed_start_has_no_start_time(store, history):
    store.commit([fixtures.make_alarm_result(60, "cleared")])
    (row,) = make_view(history)["alarms"]["table"]["rows"]
    assert (row["cells"][0], row["cells"][3]) == ("Earlier", "Cleared 2026-01-01 00:01:00")


def test_alarm_transitions_with_equal_times_are_in_arrival_order(store, history):
    acknowledged = fixtures.make_alarm_result(
        5000, "acknowledged", by="night shift", comment="stopping"
    )
    store.commit(
        [
            fixtures.make_alarm_result(5000),
            acknowledged,
            fixtures.make_alarm_result(5001, "cleared"),
        ]
    )
    (row,) = make_view(history)["alarms"]["table"]["rows"]
    assert row["cells"][3].splitlines() == [
        "Acknowledged 2026-01-01 01:23:20 by night shift: stopping",
        "Cleared 2026-01-01 01:23:21",
    ]
    assert (row["flagged"], row["key"]) == (False, "a1")


def test_range_ends_at_data_time_after_clock_is_set_back(store, history):
    store_windows(store, [9000], evidence=0.9)
    store_windows(store, [0, 1])
    view = make_view(history, span_s=600, data_time_s=START_S + 2)
    assert find_trace(view["evidence"], "Evidence")["y"] == [0.3, 0.3]


def test_last_arrival_is_displayed_where_runs_overlap(store, history):
    for times_s, level in (range(0, 40, 2), 0), ([11, 13], 3):
        store_windows(store, times_s, evidence=level + 0.5)
        store.commit(make_result(time_s, fixtures.make_damage_state(level)) for time_s in times_s)
    view = make_view(history, damage=fixtures.make_damage_state(3), data_time_s=START_S + 15)
    assert find_trace(view["damage"], "As known then")["y"] == [0] * 8 + [3, 3]
    assert view["sensors"]["table"]["rows"][0]["cells"][:3] == ["c", "Working, changed", "3.5"]
    assert "00:00:13" in view["spectrum"]["caption"]
    assert "00:00:13" in view["vector"]["caption"]


def test_results_of_other_articles_are_excluded(store, history):
    store_windows(store, [0, 1], evidence=9.0, article="old")
    store.commit([make_result(1, LogEntry("baseline", "frozen"), "old")])
    assert not any(p["figure"] for p in make_view(history)["panels"])


def test_range_and_cursor_select_past_results(store, history):
    for time_s in range(0, 100, 10):
        store.commit(make_window_results(time_s, CHANNELS, 0.1 + time_s / 200))
    query = {"start_s": START_S + 20, "end_s": START_S + 45}
    view = make_view(history, query=query)
    assert find_trace(view["evidence"], "Evidence")["y"] == [0.2, 0.25, 0.3]
    assert view["spectrum"]["caption"].startswith("2026-01-01 00:00:40")
    for cursor_s, expected_time in (35, "00:00:30"), (5, "00:00:00"), (-5, "00:00:00"):
        view = make_view(history, query=query | {"cursor_s": START_S + cursor_s})
        assert expected_time in view["spectrum"]["caption"]
    assert not make_view(history, query={"end_s": START_S - 5})["evidence"]["figure"]
    assert not make_view(history, query={"start_s": START_S + 500})["evidence"]["figure"]


def test_earlier_article_is_opened_and_overlaid(store, history):
    store_windows(store, [0], rpm=3000.0, article="old")
    store_windows(store, [10])
    view = make_view(history, query={"article": "old"})
    assert view["articles"] == ["old", ARTICLE]
    assert "3,000 rpm" in view["spectrum"]["caption"]
    panel = make_view(history, query={"reference_article": "old", "reference_s": START_S})[
        "spectrum"
    ]
    peaks_hz = [
        fixtures.HZ[np.argmax(find_trace(panel, n)["y"])] for n in ("Measured", "Reference")
    ]
    assert peaks_hz == pytest.approx([300, 150], abs=2)


def test_times_are_in_requested_time_zone(store, history):
    store_windows(store, [0])
    panel = make_view(history, time_zone=TimeZone(-5.5 * 3600))["evidence"]
    assert find_trace(panel, "Evidence")["x"] == ["2025-12-31T18:30:00.000"]
    assert panel["figure"]["layout"]["xaxis"]["title"]["text"] == "Time (UTC-05:30)"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
@pytest.mark.parametrize("rpm", [None, 0.0, 6000.0])
def test_non_finite_and_zero_values_are_plotted(store, history, value, rpm):
    blades = replace(fixtures.make_mistuning(), delta=np.full(18, value), change=np.full(18, value))
    for time_s, hz in (0, fixtures.HZ[:7] / 3), (0, fixtures.HZ), (1, fixtures.HZ):
        records = [
            fixtures.make_detection(CHANNELS, value, rpm),
            fixtures.make_spectrum(CHANNELS, rpm, level_db=value, hz=hz),
            fixtures.make_orders(CHANNELS, value, rpm),
            blades,
        ]
        store.commit(make_result(time_s, record) for record in records)
    view = make_view(history)
    assert all(math.isfinite(end) for end in view["evidence"]["figure"]["layout"]["yaxis"]["range"])
    assert len(view["waterfall"]["figure"]["data"][0]["z"]) == 2


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 5000), st.sampled_from([("a",), ("b", "a"), ("b",), ("c", "b")])),
        unique_by=lambda entry: entry[0],
        max_size=300,
    )
)
def test_channel_is_read_from_every_channel_set(tmp_path_factory, entries):
    entries.sort()
    with Store(tmp_path_factory.mktemp("store") / "store.sqlite") as store:
        store.commit(
            result
            for time_s, channels in entries
            for result in make_window_results(time_s, channels)
        )
        history, time_range = History(store), TimeRange(ARTICLE, START_S, START_S + 5000)
        results = history.read_channel_results(time_range)
        for name in CHANNELS:
            rows = {START_S + t: names.index(name) for t, names in entries if name in names}
            spectra = history.sample_channel_rows(
                time_range, Spectrum, name, extract_channel_spectrum, 128
            )
            times_s = [spectrum.time_s for spectrum in spectra]
            assert all(s.psd_db[0] == -40 - rows[s.time_s] / 4 for s in spectra)
            assert all(earlier < later for earlier, later in itertools.pairwise(times_s))
            assert len(times_s) <= 130
            assert all(
                any(abs(time_s - sampled_s) < 80 for sampled_s in times_s) for time_s in rows
            )
            assert (results[name].time_s if name in results else None) == max(rows, default=None)
            assert times_s[-1:] == sorted(rows)[-1:]


def test_another_article_is_overlaid_at_the_same_time_and_cycle_of_its_test(store, history):
    for article, start_s, count, growth in ("disc-6", -9000, 300, 0.01), (ARTICLE, 0, 100, 0.001):
        for step in range(count):
            evidence = 0.1 + growth * step
            results = make_window_results(start_s + step, CHANNELS, evidence, article=article)
            cycle = Cycle(step + 1, 6000.0, "a", (growth * step / 10, 0.0))
            store.commit([*results, make_result(start_s + step, cycle, article)])
    view = make_view(history, query={"compared_article": "disc-6"})
    evidence, own = (find_trace(view["evidence"], name) for name in ("disc-6", "Evidence"))
    assert evidence["x"][:100] == own["x"]
    assert evidence["y"] == pytest.approx(0.1 + 0.01 * np.arange(199))
    cycles, layout = find_trace(view["cycles"], "disc-6"), view["cycles"]["figure"]["layout"]
    assert (cycles["x"][-1], cycles["y"][-1]) == (300, 29.9)
    assert layout["xaxis"]["range"][1] > 300 and layout["yaxis"]["range"][1] > 29.9
    assert "Reference: disc-6" in view["spectrum"]["caption"]
