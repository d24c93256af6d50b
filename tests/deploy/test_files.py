"""What can be checked of deploy/ without running a container or systemd."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from shm_daemon.common.mqtt_client import MqttSettings, open_connection
from shm_daemon.config.model import load_config
from shm_daemon.errors import InputError
from tests.servers import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
COMPOSE = (DEPLOY / "compose.yaml").read_text()
SECRETS = dict.fromkeys(re.findall(r"\$\{(\w+):\?", COMPOSE), "0123456789abcdef")


def test_compose_pins_images_binds_to_loopback_and_has_no_default_password():
    for service in yaml.safe_load(COMPOSE)["services"].values():
        assert "build" in service or re.search(r":\d+\.\d+\.\d+(-alpine)?$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        for name, value in service["environment"].items():
            assert ":?" in value or not name.endswith(("PASSWORD", "TOKEN"))
        for source in (volume.partition(":")[0] for volume in service["volumes"]):
            assert not source.startswith(".") or (DEPLOY / source).exists()
    manual = (DEPLOY.parent / "docs" / "deployment.md").read_text()
    assert set(re.search(r"for name in (.*);", manual)[1].split()) == set(SECRETS)


@pytest.fixture
def compose(require_program):
    """Return the command line of Docker's plugin, or else of the standalone program."""
    plugin = ["docker", "compose"]
    if shutil.which("docker") and subprocess.run([*plugin, "version"]).returncode == 0:
        return plugin
    require_program("docker-compose")
    return ["docker-compose"]


def test_compose_file_requires_its_secrets(compose):
    command = [*compose, "--env-file", os.devnull, "-f", DEPLOY / "compose.yaml", "config"]
    environment = {name: value for name, value in os.environ.items() if name not in SECRETS}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode and "deploy/.env" in process.stderr
    config = subprocess.check_output([*command, "--format", "json"], env=environment | SECRETS)
    assert set(json.loads(config)["services"]) == {"daemon", "mosquitto", "influxdb", "grafana"}


def test_daemon_config_loads_with_compose_environment(monkeypatch):
    for name in yaml.safe_load(COMPOSE)["services"]["daemon"]["environment"]:
        monkeypatch.setenv(name, SECRETS[name])
    config = load_config(DEPLOY / "daemon" / "config.yaml")
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert f"VOLUME {config.state_dir}\n" in dockerfile
    assert f"NUMBA_CACHE_DIR={config.state_dir}/" in dockerfile
    assert f":{config.web.port}/healthz" in dockerfile
    assert re.search(r"^USER [1-9]", dockerfile, re.MULTILINE)


def test_systemd_accepts_the_unit(require_program, tmp_path):
    require_program("systemd-analyze")
    text = (DEPLOY / "systemd" / "shm-daemon@.service").read_text()
    unit = tmp_path / "shm-daemon@pit-1.service"
    unit.write_text(text.replace("/opt/shm-daemon/bin/shm-daemon", sys.executable))
    process = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert process.returncode == 0
    assert unit.name not in process.stderr  # an unknown key is only a warning


def test_compose_broker_rejects_anonymous_clients(require_program, start_mosquitto, tmp_path):
    require_program("mosquitto_passwd")
    passwords, included = tmp_path / "passwords", tmp_path / "conf.d"
    subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "shm", "right"], check=True)
    included.mkdir()
    shutil.copy(DEPLOY / "mosquitto" / "mosquitto.conf", included)
    text = (DEPLOY / "mosquitto" / "listener.conf").read_text()
    for container_path, test_path in {
        "listener 1883": "",
        "/tmp/passwords": passwords,
        "/mosquitto/data": tmp_path,
        "/etc/mosquitto/conf.d": included,
    }.items():
        text = text.replace(container_path, str(test_path))
    broker = start_mosquitto(*text.splitlines())
    with open_connection(MqttSettings(url=broker.url, username="shm", password="right")):
        pass
    with pytest.raises(InputError, match="refused"), open_connection(MqttSettings(url=broker.url)):
        pass
    broker.stop()
    assert (tmp_path / "mosquitto.db").exists()


def test_broker_keeps_long_queue_of_any_qos_through_restart(start_mosquitto):
    broker = start_mosquitto(*(DEPLOY / "mosquitto" / "mosquitto.conf").read_text().splitlines())
    settings, received = MqttSettings(url=broker.url, version="3.1.1"), []
    subscriber = Client(CallbackAPIVersion.VERSION2, "offline", clean_session=False)
    subscribed = threading.Event()
    subscriber.on_subscribe = lambda *_: subscribed.set()
    subscriber.on_message = lambda _client, _data, message: received.append(int(message.payload))
    subscriber.connect(settings.host, settings.port)
    subscriber.subscribe("data", qos=1)
    wait_until(lambda: subscriber.loop(0.01) or subscribed.is_set())
    subscriber.disconnect()

    with open_connection(settings) as publisher:
        for number in range(2999):
            publisher.publish("data", number, qos=0)
        publisher.publish("data", 2999, qos=1).wait_for_publish(30)
    broker.stop()
    broker.start()

    subscriber.reconnect()
    subscriber.loop_start()
    try:
        wait_until(lambda: len(received) >= 3000)
    finally:
        subscriber.disconnect()
        subscriber.loop_stop()
    assert received == list(range(3000))
