"""`reload` and SIGHUP apply a changed config, and lose neither data nor learning."""

import signal

import yaml

from tests.servers import wait_until
from tests.service.fixtures import (
    SimulatedStream,
    get_status,
    make_config,
    publish,
    wait_until_processed,
)


def edit_rig_config(daemon, **settings):
    config = yaml.safe_load(daemon.config_path.read_text())
    config["rigs"]["pit"] |= settings
    daemon.config_path.write_text(yaml.safe_dump(config))


def test_reload_applies_a_limit_keeps_learning_and_refuses_an_invalid_config(
    mosquitto, webhook, start_daemon
):
    config = make_config(mosquitto, webhook)
    config["hooks"].append({"type": "mqtt", "url": mosquitto.url})  # it has private state
    daemon, stream = start_daemon(config), SimulatedStream()
    publish(mosquitto, stream.make_payloads(60))
    wait_until_processed(daemon, 60)
    learned_fraction = get_status(daemon)["learned_fraction"]
    assert "has not changed" in daemon.run_cli("reload").stdout

    edit_rig_config(daemon, limits=[{"abve": 0.01}])
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "the old one stays in use" in daemon.read_log())
    assert "abve" in daemon.read_log()

    edit_rig_config(daemon, limits=[], baseline="missing.baseline")
    assert "missing.baseline" in daemon.run_cli("reload").stderr

    edit_rig_config(daemon, limits=[{"above": 0.01, "level": "warning"}], baseline=None)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "it changes pit" in daemon.read_log())
    publish(mosquitto, stream.make_payloads(10))
    webhook.wait_for_event(kind="limit")
    wait_until_processed(daemon, 70)
    assert get_status(daemon)["learned_fraction"] > learned_fraction > 0
    assert daemon.stop() == 0
