"""The live page in Chromium, against a real daemon and broker."""

import json
import re
import signal
import time
from zipfile import ZipFile

import msgspec
import pytest
from msgspec.structs import replace

from shm_daemon.simulation.rotor import Rotor, RotorSimulator
from shm_daemon.storage.store import Store, get_store_path
from tests.servers import send_http_request
from tests.web import fixtures
from tests.web.fixtures import MARKUP
from tests.web.live_rig import make_config, publish_signal

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


def download_file(page, button):
    with page.expect_download() as download_info:
        button.click()
    return download_info.value


def test_stream_timeout_and_stalled_daemon_are_not_displayed_as_healthy(
    mosquitto, start_daemon, open_page
):
    daemon = start_daemon(make_config(mosquitto, {"silence_s": 2}))
    page = open_page(daemon.url)
    tile = page.locator(".tile")
    publish_signal(mosquitto, RotorSimulator(Rotor.make_composite(2, 2048.0)), 32, time.time())
    expect(tile).to_contain_text("0 of 3")
    expect(tile).to_contain_text("Unknown")
    expect(page.locator(".sensors")).to_contain_text("Fault")

    daemon.process.send_signal(signal.SIGSTOP)  # its socket stays open, and nothing answers
    expect(tile).to_contain_text("No contact")
    expect(page.locator("#outage")).to_be_visible()
    page.locator(".logbook").scroll_into_view_if_needed()
    expect(page.locator("#outage")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name="Learn…")).to_be_disabled()
    daemon.process.send_signal(signal.SIGCONT)
    expect(tile).to_contain_text("Unknown")
    expect(page.locator("#outage")).to_be_hidden()


def test_background_tab_is_not_connected_before_first_response(populated_daemon, open_page):
    page = open_page(populated_daemon.url)
    page.add_init_script(
        """Object.defineProperty(document, "hidden", { value: true });
           window.fetch = () => new Promise(() => {});"""
    )
    page.reload()
    expect(page.locator("#connection")).to_have_text("Not connected")


@pytest.fixture
def populated_daemon(mosquitto, start_daemon):
    daemon = start_daemon(make_config(mosquitto, {"silence_s": 3600}))
    with Store(get_store_path(daemon.state_dir, "pit")) as store:
        store.commit(
            [*fixtures.make_results_with_markup(), *fixtures.make_window_results(9, ["probe"])]
        )
    captures = daemon.state_dir / "pit" / "captures"
    captures.mkdir(exist_ok=True)
    for name in "a1.npz", "a1.001.npz":
        (captures / name).write_text(name)
    return daemon


def test_phone_layout_escapes_markup_and_zooms_by_touch(populated_daemon, open_page):
    viewport = {"width": 360, "height": 740}
    page = open_page(populated_daemon.url, viewport=viewport, has_touch=True, is_mobile=True)
    expect(page.locator(".figure .cartesianlayer")).to_have_count(8)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("main a, main img, main i").count() == 0
    for cell in page.locator(".logbook td").last, page.get_by_role("button", name="a1"):
        box = cell.bounding_box()
        assert box["x"] + box["width"] <= 360
    assert page.locator("#channel").input_value() == MARKUP
    assert page.locator(".modebar-btn[data-title*=Share]").count() == 0

    with ZipFile(download_file(page, page.get_by_role("button", name="a1")).path()) as archive:
        assert archive.read("a1.001.npz") == b"a1.001.npz"

    panel = page.locator(".spectrum")
    panel.get_by_role("button", name="Drag to zoom").tap()
    panel.locator(".figure").scroll_into_view_if_needed()
    box = panel.locator(".nsewdrag").bounding_box()
    session = page.context.new_cdp_session(page)
    for event_type, offsets in ("Start", [50]), ("Move", [100]), ("Move", [150]), ("End", []):
        points = [{"x": box["x"] + offset, "y": box["y"] + 80} for offset in offsets]
        session.send(
            "Input.dispatchTouchEvent", {"type": f"touch{event_type}", "touchPoints": points}
        )
    panel.get_by_role("button", name="Reset zoom").tap()
    expect(panel.get_by_role("button", name="Reset zoom")).to_be_hidden()

    page.get_by_role("button", name="probe").click()
    expect(page.locator(".spectrum .caption")).to_contain_text("6,000 rpm")


def drag_across(page, figure):
    """Drag over the middle of `figure`'s first plot area."""
    figure.scroll_into_view_if_needed()
    box = figure.locator(".nsewdrag, .maindrag").first.bounding_box()
    start, end = (
        (box["x"] + fraction * box["width"], box["y"] + fraction * box["height"])
        for fraction in (0.55, 0.75)
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


READ_RANGES = """element => {
    const { xaxis, yaxis, polar } = element._fullLayout;
    return polar ? [polar.radialaxis.range] : [xaxis.range, yaxis.range];
}"""


def test_every_figure_retains_zoom_until_it_is_reset(populated_daemon, open_page):
    page = open_page(populated_daemon.url, viewport={"width": 1900, "height": 1400})
    expect(page.locator(".figure .cartesianlayer")).to_have_count(8)
    figures = page.locator(".panel:not(.evidence) .figure").all()
    for figure in figures:
        drag_across(page, figure)
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(len(figures))
    figures = [figure.element_handle() for figure in figures]  # further panels will appear
    zoomed_ranges = [figure.evaluate(READ_RANGES) for figure in figures]

    # Every figure's own range changes, and the page moves to another channel.
    mistuning = fixtures.make_mistuning()
    mistuning = replace(mistuning, delta=3 * mistuning.delta, change=3 * mistuning.change)
    with Store(get_store_path(populated_daemon.state_dir, "pit")) as store:
        results = fixtures.make_window_results(8.5, ["probe"], rpm=8000.0)
        results += fixtures.make_window_results(12, [MARKUP, "probe"], 900.0, rpm=9000.0)
        store.commit([*results, fixtures.make_result(12, mistuning)])
    expect(page.locator("#channel")).to_have_value("probe")
    page.wait_for_function("document.querySelector('.vector .figure').data[0].r.length")
    assert [figure.evaluate(READ_RANGES) for figure in figures] == zoomed_ranges


def test_evidence_zoom_cursor_and_reference_are_in_address(populated_daemon, open_page):
    page = open_page(populated_daemon.url, viewport={"width": 1900, "height": 1400})
    evidence, caption = page.locator(".evidence .figure"), page.locator(".spectrum .caption")
    expect(page.locator(".figure .cartesianlayer")).to_have_count(8)
    drag_across(page, evidence)
    expect(page).to_have_url(re.compile(r"#pit\?start_s=.*&end_s="))
    expect(caption).to_contain_text("00:00:07")
    zoomed_ranges = evidence.evaluate(READ_RANGES)
    page.wait_for_function("e => e.data[1].x.length < 5", arg=evidence.element_handle())
    assert evidence.evaluate(READ_RANGES) == zoomed_ranges

    # A double-click gives the present scale, and not the one before the zoom.
    with Store(get_store_path(populated_daemon.state_dir, "pit")) as store:
        store.commit(fixtures.make_window_results(12, [MARKUP], 900.0))
    evidence.locator(".nsewdrag").first.dblclick(force=True)
    page.wait_for_function(
        "e => 10 ** e.layout.yaxis.range[1] > 900", arg=evidence.element_handle()
    )
    expect(page.locator("#past")).to_be_hidden()

    page.get_by_title("Show the spectrum at this time").click()
    expect(caption).to_contain_text("00:00:03")
    page.get_by_role("button", name="Keep spectrum as reference").click()
    evidence.locator(".trace.scatter:has(.point)").nth(-2).locator(".point").last.click(force=True)
    expect(page).not_to_have_url(re.compile(f"cursor_s={int(fixtures.START_S) + 3}"))
    page.reload()
    expect(caption).to_contain_text(re.compile("00:00:12.*Reference: disc-7, 2026-01-01 00:00:03"))
    page.get_by_role("button", name="Back to the present").click()
    expect(page).not_to_have_url(re.compile("cursor_s"))


def test_tile_leads_with_kind_and_level(populated_daemon, open_page):
    page = open_page(populated_daemon.url)
    response = json.loads(send_http_request(f"{populated_daemon.url}/api/status")[1])
    page.route("**/api/status", lambda route: route.fulfill(json=response))
    tile = page.locator(".tile")
    for alarm_fields, learned_fraction, expected_class, expected_text in [
        ([("sensor", "warning")], None, "warning", r"Sensor fault\s*Warning"),
        ([("change", "warning")], None, "warning", r"Changed\s*Warning"),
        (
            [("sensor", "warning"), ("damage", "critical")],
            0.4,
            "alarmed",
            r"Damage\s*Critical.*baseline: 40%",
        ),
    ]:
        alarms = [
            msgspec.to_builtins(
                fixtures.make_alarm_result(0, kind=kind, level=level, id=kind).record
            )
            for kind, level in alarm_fields
        ]
        response["rigs"]["pit"]["status"] |= {
            "condition": "alarmed",
            "alarms": alarms,
            "learned_fraction": learned_fraction,
        }
        expect(tile).to_contain_text(re.compile(expected_text, re.DOTALL))
        expect(tile).to_have_class(f"tile {expected_class}")


def test_overflowing_table_has_scroll_hint(populated_daemon, open_page):
    page = open_page(populated_daemon.url)
    expect(page.locator(".sensors tbody tr")).to_have_count(2)
    expect(page.locator(".sensors .scroll-hint")).to_be_hidden()
    with Store(get_store_path(populated_daemon.state_dir, "pit")) as store:
        store.commit(fixtures.make_window_results(10, [f"blade{number}" for number in range(11)]))
    expect(page.get_by_text("Scroll to see all 13 rows")).to_be_visible()


def test_invalid_requests_are_rejected_with_cause(populated_daemon):
    for path, status, cause in [
        ("api/rigs/pit/view?span_s=-1", 400, "span_s"),
        ("api/rigs/pit/view?span_s=nan", 400, "span_s"),
        ("api/rigs/pit/report?utc_offset_s=999999", 400, "utc_offset_s"),
        ("api/rigs/pit/view?cursor_s=nan", 400, "cursor_s"),
        ("api/rigs/pit/view?start_s=2&end_s=1", 400, "must be before"),
        ("api/rigs/pit/report?article=disc7", 400, "did you mean 'disc-7'"),
        ("api/rigs/pot/view", 404, "did you mean 'pit'"),
        ("api/rigs/pit/captures/..%2Fstore.sqlite", 404, "no capture"),
        ("static/..%2Fpage.py", 404, ""),
    ]:
        response = send_http_request(f"{populated_daemon.url}/{path}")
        assert response[0] == status, path
        assert cause in response[1].decode()
