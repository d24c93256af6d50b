"""The page's dialogs and alarm list in Chromium, against a real daemon and broker."""

import json
import re
import signal
import time

import numpy as np
import pytest

from tests.servers import HOST, find_free_port, open_mail_server, wait_until
from tests.service.fixtures import TOPIC, get_status, make_config, post_command, publish
from tests.web.live_rig import ARTICLE, FIRST_BASELINE, SECOND_BASELINE

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

PHONE_VIEWPORT = {"width": 360, "height": 740}


def open_dialog(page, button_name):
    """Open a command's dialog, enter the operator's name, and return the dialog."""
    page.get_by_role("button", name=button_name).click()
    dialog = page.locator("#command")
    dialog.get_by_label("Your name").fill("night shift")
    return dialog


def submit_dialog(dialog):
    dialog.locator(".primary").click()


def is_learning(rig):
    return get_status(rig.daemon)["learned_fraction"] is not None


def test_learning_is_forced_only_for_confirmed_alarms(live_rig, open_page):
    page = open_page(live_rig.daemon.url)
    expect(page.locator(".tile .notices")).to_contain_text("no hook")
    cancel_button = page.get_by_role("button", name="Cancel learning…")
    dialog = open_dialog(page, "Learn…")
    confirmation = dialog.get_by_label("has been inspected")
    expect(confirmation).to_be_hidden()
    expect(cancel_button).to_be_hidden()

    # Neither the first alarm nor a further one is covered by what was confirmed before it.
    for raise_alarm in live_rig.raise_damage_alarm, live_rig.raise_limit_alarm:
        alarm = raise_alarm()
        submit_dialog(dialog)
        expect(page.locator("#command-error")).to_contain_text(alarm["id"])
        expect(page.locator("#command-error")).to_be_in_viewport(ratio=0.9)
        expect(page.locator("#command-error")).not_to_contain_text("--force")
        assert not is_learning(live_rig)
        expect(page.locator("#command-alarms")).to_contain_text(alarm["id"])
        expect(confirmation).not_to_be_checked()
        confirmation.check()

    dialog.get_by_role("button", name="Cancel").click()
    open_dialog(page, "Learn…")
    expect(page.locator("#command-alarms")).to_contain_text(alarm["message"])
    submit_dialog(dialog)
    expect(confirmation).to_be_focused()  # the browser requires it
    assert not is_learning(live_rig)
    confirmation.check()
    submit_dialog(dialog)
    expect(dialog).to_be_hidden()
    assert is_learning(live_rig)

    submit_dialog(open_dialog(page, "Cancel learning…"))
    expect(cancel_button).to_be_hidden()
    assert not is_learning(live_rig)


def test_acknowledge_all_covers_only_listed_alarms(live_rig, open_page):
    damage_alarm = live_rig.raise_damage_alarm()
    page = open_page(live_rig.daemon.url)
    dialog = open_dialog(page, "Acknowledge all…")
    expect(dialog).to_contain_text(damage_alarm["id"])
    limit_alarm = live_rig.raise_limit_alarm()
    submit_dialog(dialog)
    expect(page.locator("#command-error")).to_contain_text("Another alarm")
    expect(dialog).to_contain_text(limit_alarm["id"])
    assert {alarm["state"] for alarm in get_status(live_rig.daemon)["alarms"]} == {"raised"}

    submit_dialog(dialog)
    expect(page.get_by_role("button", name="Acknowledge")).to_have_count(0)
    assert {alarm["by"] for alarm in get_status(live_rig.daemon)["alarms"]} == {"night shift"}


def test_capture_and_keyboard_acknowledgement_of_new_alarm(live_rig, open_page):
    alarm = live_rig.raise_limit_alarm()
    page = open_page(live_rig.daemon.url)
    item = page.locator(f"#open-alarms li[data-key='pit/{alarm['id']}']")
    with page.expect_download() as download_info:
        with page.expect_response(lambda response: response.status == 202):
            item.get_by_role("button", name="Download capture").click()
        live_rig.publish_signal(30)
    assert download_info.value.suggested_filename.startswith(alarm["id"])

    item.get_by_role("button", name="Acknowledge…").press("Enter")
    name_input = page.get_by_label("Your name")
    name_input.fill("   ")
    name_input.press("Enter")
    assert name_input.evaluate("input => input.validity.patternMismatch")
    assert post_command(live_rig.daemon, "ack", alarm_id=alarm["id"], by="   ")[0] == 400
    name_input.fill("night shift")
    name_input.press("Enter")
    expect(item.get_by_role("button", name="Acknowledge…")).to_be_hidden()
    expect(page.locator(".tile:focus, .acknowledge:focus")).to_be_visible()


def test_cancel_stops_waiting_command_and_late_answer_leaves_next_dialog(live_rig, open_page):
    page = open_page(live_rig.daemon.url)
    commands = []
    page.route(re.compile("/(learn|reset)$"), lambda route: commands.append(route))
    dialog = open_dialog(page, "Learn…")
    live_rig.daemon.process.send_signal(signal.SIGSTOP)
    submit_dialog(dialog)
    expect(dialog).to_contain_text("Nothing has been sent")
    dialog.get_by_role("button", name="Cancel").click()
    live_rig.daemon.process.send_signal(signal.SIGCONT)

    with page.expect_request("**/reset"):
        submit_dialog(open_dialog(page, "Reset damage…"))
    dialog.get_by_role("button", name="Close").click()
    open_dialog(page, "Test alarm…")
    (command,) = commands
    command.continue_()
    expect(page.locator("#late-result")).to_contain_text("Reset damage (pit) was executed")
    submit_dialog(dialog)
    expect(dialog).to_contain_text("no hook, so the alarm reached nobody")


def test_test_alarm_lists_outcome_of_each_hook(mosquitto, webhook, start_daemon, open_page):
    webhook.status = 500
    with open_mail_server() as (mail_port, _):
        addresses = "from=rig@example.org&to=me@example.org"
        hooks = {
            "webhook": {"type": "webhook", "url": webhook.url},
            "mqtt": {"type": "mqtt", "url": mosquitto.url},
            "mqtt-down": {"type": "mqtt", "url": f"mqtt://{HOST}:{find_free_port()}"},
            "command": {"type": "command", "command": ["true"]},
            "command-rejecting": {"type": "command", "command": ["sh", "-c", "exit 65"]},
            "mail": {"type": "apprise", "url": f"mailto://{HOST}:{mail_port}?{addresses}"},
            "mail-down": {
                "type": "apprise",
                "url": f"mailto://{HOST}:{find_free_port()}?{addresses}",
            },
        }
        entries = [hook | {"name": name} for name, hook in hooks.items()]
        page = open_page(start_daemon(make_config(mosquitto) | {"hooks": entries}).url)
        submit_dialog(open_dialog(page, "Test alarm…"))
        outcomes = [
            "failed.*500",
            "delivered",
            "failed",
            "delivered",
            "rejected.*65",
            "delivered",
            "failed",
        ]
        expect(page.locator("#hook-outcomes li")).to_have_text(
            [
                re.compile(f"{name}: {outcome}")
                for name, outcome in zip(hooks, outcomes, strict=True)
            ]
        )


def test_earlier_baseline_is_restored_from_list(live_rig, open_page):
    live_rig.learn_second_baseline()
    page = open_page(live_rig.daemon.url)
    active_item = page.locator("#baselines li").filter(has=page.locator(".active:visible"))
    page.get_by_role("button", name="Baselines…").click()
    expect(page.locator("#baselines li b")).to_have_text([SECOND_BASELINE, FIRST_BASELINE])
    expect(active_item).to_contain_text(SECOND_BASELINE)
    dialog = open_dialog(page, "Restore…")
    expect(dialog).to_contain_text(FIRST_BASELINE)
    submit_dialog(dialog)
    expect(dialog).to_be_hidden()
    assert get_status(live_rig.daemon)["baseline"] == FIRST_BASELINE
    page.get_by_role("button", name="Baselines…").click()
    expect(active_item).to_contain_text(FIRST_BASELINE)


def test_mount_dialog_lists_alarms_that_it_closes(live_rig, open_page):
    alarm = live_rig.raise_damage_alarm()
    page = open_page(live_rig.daemon.url)
    dialog = open_dialog(page, "Mount article…")
    expect(dialog).to_contain_text("mounted here before resumes")
    expect(page.locator("#command-alarms")).to_contain_text(alarm["message"])
    dialog.get_by_label("Name of the article").fill("disc-8")
    submit_dialog(dialog)
    expect(page.locator("#open-alarms li")).to_have_count(0)
    assert is_learning(live_rig)
    expect(page.get_by_role("button", name="Cancel learning…")).to_be_hidden()  # it has no baseline

    open_dialog(page, "Mount article…").get_by_label("Name of the article").fill(ARTICLE)
    expect(page.locator("#command-alarms")).to_be_hidden()
    submit_dialog(dialog)
    expect(page.locator("#open-alarms li")).to_contain_text(alarm["message"])


def test_open_alarm_displays_present_figures(live_rig, open_page):
    alarm = live_rig.raise_limit_alarm()
    page = open_page(live_rig.daemon.url)
    item = page.locator(f"#open-alarms li[data-key='pit/{alarm['id']}']")
    expect(item).to_contain_text(alarm["message"])
    messages = {a["id"]: a["message"] for a in live_rig.publish_signal(4, gain=90)["alarms"]}
    assert messages[alarm["id"]] != alarm["message"]
    expect(item).to_contain_text(messages[alarm["id"]])


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, {"width": 1280, "height": 720}])
def test_alarm_on_1024_channels_fits_viewport(mosquitto, start_daemon, open_page, viewport):
    daemon = start_daemon(make_config(mosquitto, limits=[{"above": 10}]))
    rate_hz, generator = 256, np.random.default_rng(0)
    names = [f"stage_2_compressor_blade_root_strain_gauge_{number}" for number in range(1024)]
    payloads = []
    for second in range(3):
        samples = generator.normal(0, 100, (len(names), rate_hz)).round().tolist()
        header = {"time": time.time() + second, "index": second * rate_hz, "fs": rate_hz}
        payloads.append(json.dumps(header | {"channels": dict(zip(names, samples, strict=True))}))
    publish(mosquitto, payloads, TOPIC)
    (alarm,) = wait_until(lambda: get_status(daemon)["alarms"])
    assert len(alarm["details"]["channels"]) == len(names)

    page = open_page(daemon.url, viewport=viewport)
    expect(page.locator(".alarms tbody tr")).to_have_count(1)
    expect(page.locator("#open-alarms")).to_contain_text("and 1019 more")
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    assert page.locator("#open-alarms").bounding_box()["height"] < viewport["height"] / 2
    assert page.locator(".tile .reason").bounding_box()["height"] < viewport["height"] / 8
    for button_name in (
        "Acknowledge…",
        "Acknowledge all…",
        "Mount article…",
        "Learn…",
        "Reset damage…",
        "Test alarm…",
    ):
        dialog = open_dialog(page, button_name)
        expect(dialog).to_be_in_viewport(ratio=1)
        assert dialog.evaluate("element => element.scrollWidth <= element.clientWidth")
        dialog.get_by_role("button", name="Cancel").click()


def test_bypass_is_shown_until_it_is_ended(live_rig, open_page):
    live_rig.publish_signal(4)
    page = open_page(live_rig.daemon.url)
    dialog = open_dialog(page, "Bypass channel…")
    dialog.locator("select[name=channel]").select_option("sensor2")
    dialog.locator("input[name=bypass_minutes]").fill("30")
    submit_dialog(dialog)
    expect(page.locator(".tile")).to_contain_text("sensor2 is bypassed for 30 more min, by night")
    expect(page.locator(".sensors tr", has_text="sensor2")).to_contain_text("Bypassed")
    submit_dialog(open_dialog(page, "End bypass…"))
    expect(page.locator(".logbook")).to_contain_text("ended the bypass of sensor2")
    expect(page.get_by_role("button", name="End bypass…")).to_be_hidden()

    process = live_rig.daemon.run_cli("bypass", "sensor1", "--minutes", 0.02, "--by", "day shift")
    assert "sensor1 is bypassed until" in process.stdout
    expect(page.locator(".logbook")).to_contain_text("the bypass of sensor1 has ended")

    page.get_by_role("button", name="Baselines…").click()
    submit_dialog(open_dialog(page, "Add the present running…"))
    expect(page.locator(".logbook")).to_contain_text("began to add a healthy state")
