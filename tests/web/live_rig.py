"""Drives one rig of a running daemon into the states in which an operator acts."""

import json

import paho.mqtt.publish

from tests.servers import HOST
from tests.service.fixtures import (
    SimulatedStream,
    get_status,
    post_command,
    publish,
    wait_until_processed,
)

ARTICLE = "disc-7"
FIRST_BASELINE, SECOND_BASELINE = f"{ARTICLE}-1.baseline", f"{ARTICLE}-2.baseline"


def make_config(broker, rig=None, **sections):
    rig = {"streams": [{"type": "json", "topic": "pit"}], "article": ARTICLE} | (rig or {})
    return {"mqtt": {"url": broker.url}, "rigs": {"pit": rig}} | sections


def publish_signal(broker, simulator, duration_s, start_s):
    rate_hz, messages = simulator.rotor.sample_rate_hz, []
    for _ in range(duration_s):
        header = {
            "time": start_s + simulator.index / rate_hz,
            "index": simulator.index,
            "fs": rate_hz,
        }
        samples = simulator.run(int(rate_hz), rpm=3000.0).astype(float).round(3).tolist()
        body = header | {"channels": dict(zip(simulator.channels, samples, strict=True))}
        messages.append(("pit", json.dumps(body), 1))
    paho.mqtt.publish.multiple(messages, HOST, broker.port)


class LiveRig:
    """The rig `name` of `daemon`, which subscribes to the topic `name` at `broker`."""

    def __init__(self, name, daemon, broker):
        self.name, self.daemon = name, daemon
        self._broker, self._stream = broker, SimulatedStream()

    def publish_signal(self, duration_s, gain=1.0):
        """Publish the next `duration_s` seconds; return the status once they are processed."""
        publish(self._broker, self._stream.make_payloads(duration_s, gain), self.name)
        return wait_until_processed(self.daemon, len(self._stream.sent_samples), self.name)

    def raise_damage_alarm(self):
        """Crack the rotor, and return its alarm."""
        self._stream.inject_crack()
        (alarm,) = self.publish_signal(20)["alarms"]
        assert (alarm["kind"], alarm["level"]) == ("damage", "critical")
        return alarm

    def raise_limit_alarm(self):
        """Overload every channel, and return that alarm."""
        self.publish_signal(6)
        alarms = self.publish_signal(2, gain=30)["alarms"]
        (alarm,) = (alarm for alarm in alarms if alarm["kind"] == "limit")
        return alarm

    def learn_second_baseline(self):
        assert post_command(self.daemon, "learn", self.name, duration_s=100)[0] == 200
        self.publish_signal(120)
        assert get_status(self.daemon, self.name)["baseline"] == SECOND_BASELINE
