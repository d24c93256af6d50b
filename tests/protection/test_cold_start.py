"""Protection while the daemon's Numba cache is empty."""

from contextlib import suppress

import psutil

from tests.service.fixtures import (
    SimulatedStream,
    get_status,
    make_config,
    publish,
    read_stored_results,
    wait_until_processed,
)


def test_overload_after_a_window_is_alarmed_before_that_window_is_compiled(
    mosquitto, webhook, start_daemon, get_baseline, tmp_path
):
    get_baseline("rpm")  # fills the usual cache, for the second start
    daemon = start_daemon(make_config(mosquitto, webhook), env={"NUMBA_CACHE_DIR": str(tmp_path)})
    stream = SimulatedStream()
    publish(mosquitto, stream.make_payloads(5))
    publish(mosquitto, stream.make_payloads(1, gain=30))
    alarm = webhook.wait_for_event(kind="limit", state="raised")
    status = get_status(daemon)
    assert not read_stored_results(daemon, "detection")
    assert not list(tmp_path.rglob("level_meter*.nbc"))
    assert (status["condition"], status["alarms"][0]["id"]) == ("alarmed", alarm["id"])

    for helper in psutil.Process(daemon.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            helper.kill()
    daemon.kill()
    daemon.env = {}
    status = wait_until_processed(daemon.start(), 6)
    assert [event["id"] for event in status["alarms"] if event["kind"] == "limit"] == [alarm["id"]]
    assert {event["state"] for event in webhook.events if event["kind"] == "limit"} == {"raised"}
