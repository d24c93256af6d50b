"""The live daemon, with durability on, between a real Mosquitto and a real InfluxDB.

In the CPU rows, a publisher sends in real time. The daemon and the reference scripts receive the
same messages, and each one's CPU time is read from the kernel. The latency rows measure the time
from the publication of the message that decides an alarm to the receipt of the stop request.
"""

import argparse
import json
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import psutil

from benchmarks.publisher import Publisher
from shm_daemon.batch.learn import learn
from shm_daemon.common import mqtt_client
from shm_daemon.recordings.recording import Recording
from shm_daemon.simulation.rotor import Rotor, RotorSimulator
from tests.servers import Daemon, InfluxDB, Mosquitto, Webhook, wait_until
from tests.service.fixtures import BROKER_CONFIG, get_status, post_command, wait_until_processed

WARM_UP_S, LEARNING_S, SIGNAL_POOL_S = 5, 60, 140
SINK_DELAY_S = 0.6
"""Longer than the sink's flush period."""
EVENT_GAIN, EVENT_DURATION_S = 10.0, 0.5
EVENT_LEAD_S = 2.0
"""Of real-time signal before each event, plus a random part of the 1 s window."""
RMS_LIMIT = 1.5
"""The healthy RMS is 1."""


@dataclass(frozen=True)
class Workload:
    payload_type: str
    channel_count: int
    rate_hz: int
    block_samples: int
    reference_scripts: tuple[str, ...] = ()
    """Modes of plain_script.py."""
    rig_count: int = 1
    """Each has `channel_count` channels and its own topics, and is sent the same signal."""

    @property
    def topic_roots(self):
        """By rig."""
        return {"pit": "cpsens"} | {f"pit{n}": f"cpsens{n}" for n in range(2, self.rig_count + 1)}

    @property
    def channels(self):
        return tuple(f"daq/1/{number}" for number in range(self.channel_count))

    def make_signal(self, seed):
        """Return a function from an index and a count to [channel, sample].

        All channels are the same long signal, each with its own shift.
        """
        simulator = RotorSimulator(Rotor.make_composite(1, self.rate_hz), seed)
        pool = np.concatenate([simulator.run(self.rate_hz)[0] for _ in range(SIGNAL_POOL_S)])
        pool /= pool.std()
        shifts = np.linspace(0, len(pool), self.channel_count, endpoint=False, dtype=int)
        tiled = np.tile(pool, 2)
        return lambda index, count: np.stack(
            [tiled[start : start + count] for start in (shifts + index) % len(pool)]
        )

    def encode_block(self, samples, index, time_s):
        """Return the topics and payloads of `samples` [channel, sample]."""
        if self.payload_type == "json":
            rows = dict(zip(self.channels, samples.astype(float).round(4).tolist(), strict=True))
            body = {"time": time_s, "index": index, "fs": self.rate_hz, "channels": rows}
            return [("rig", msgspec.json.encode(body))]
        header = struct.pack("<HHQQQ", 28, 1, int(time_s), int(time_s % 1 * 1e9), index)
        payloads = [header + row.tobytes() for row in samples]
        return [
            (f"{root}/{name}/acc/raw/data", payload)
            for name, payload in zip(self.channels, payloads, strict=True)
            for root in self.topic_roots.values()
        ]

    def write_baseline(self, path):
        get_samples, count = self.make_signal(seed=0), LEARNING_S * self.rate_hz

        def read_chunks(_length):
            return (get_samples(index, self.rate_hz) for index in range(0, count, self.rate_hz))

        learn([Recording("healthy", self.rate_hz, self.channels, count, read_chunks)]).save(path)


CPU_WORKLOADS = {
    "64": Workload("cpsens", 64, 51_200, 12_800, ("monitor", "bare")),
    "256": Workload("cpsens", 256, 51_200, 12_800),
    "1024": Workload("cpsens", 256, 51_200, 12_800, rig_count=4),
    "small": Workload("cpsens", 8, 16_384, 64, ("bare",)),
    "small-json": Workload("json", 1, 51_200, 25, ("json",)),
    "json": Workload("json", 8, 51_200, 1024, ("json",)),
}
LATENCY_WORKLOAD = Workload("cpsens", 64, 51_200, 12_800)
LATENCY_LIMITS = {"latency-limit": [{"above": RMS_LIMIT}], "latency-overload": []}


class BenchmarkRig:
    """The servers, the daemon, the reference scripts, and a publisher of `workload`."""

    def __init__(self, stack, workload, limits=(), *, has_mqtt_hook=False):
        self.workload, self._get_samples = workload, workload.make_signal(seed=1)
        self.sample_index = self.message_count = 0
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workload.write_baseline(directory / "baseline")
        self.broker = stack.enter_context(Mosquitto(directory / "mq", BROKER_CONFIG))
        self.influxdb = stack.enter_context(InfluxDB(directory / "influxdb"))
        self.influxdb.query("CREATE DATABASE plain")
        hooks = [{"type": "webhook", "url": stack.enter_context(Webhook()).url}]
        if has_mqtt_hook:  # an event also looks like damage, which must not request the stop
            hooks.append({"type": "mqtt", "url": self.broker.url, "stop_on": ["limit"]})
        rigs = {}
        for name, root in workload.topic_roots.items():
            topic = "rig" if workload.payload_type == "json" else f"{root}/#"
            streams = [{"type": workload.payload_type, "topic": topic}]
            rigs[name] = {"streams": streams, "baseline": directory / "baseline", "limits": limits}
        config = {
            "mqtt": {"url": self.broker.url},
            "sinks": [{"type": "influxdb", "url": self.influxdb.url, "database": "shm"}],
            "hooks": hooks,
            "rigs": rigs,
        }
        self.daemon = stack.enter_context(Daemon(directory / "daemon", config))
        self.processes = {"daemon": psutil.Process(self.daemon.process.pid)}
        for mode in workload.reference_scripts:
            self.processes[mode] = self._start_reference_script(stack, mode)
        self._publisher = stack.enter_context(closing(Publisher(self.broker.port)))
        metadata = {"Data": {"Type": "float"}, "Analysis chain": [{"Sampling": workload.rate_hz}]}
        for name in workload.channels if workload.payload_type == "cpsens" else ():
            for root in workload.topic_roots.values():
                self._publish(f"{root}/{name}/acc/raw/metadata", msgspec.json.encode(metadata))
        wait_until(lambda: self.processes["daemon"].cpu_percent(1) < 3, 180, "the compilation")
        self.start_s = time.time()

    def connect_client(self, stack):
        settings = mqtt_client.MqttSettings(url=self.broker.url)
        client = stack.enter_context(mqtt_client.open_connection(settings))
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return client

    def stream_signal(self, duration_s, speedup=1.0, modify_block=None):
        """Publish blocks at `speedup` times real time; return each one's publication times.

        They are by the index of its first sample. `modify_block(samples, index)` works in place.
        """
        workload, published_s, due_s = self.workload, {}, time.monotonic()
        for _ in range(int(duration_s * workload.rate_hz) // workload.block_samples):
            due_s += workload.block_samples / workload.rate_hz / speedup
            time.sleep(max(due_s - time.monotonic(), 0))
            index = self.sample_index
            samples = self._get_samples(index, workload.block_samples)
            if modify_block:
                modify_block(samples, index)
            time_s = self.start_s + index / workload.rate_hz
            messages = workload.encode_block(samples, index, time_s)
            published_s[index] = [self._publish(*message) for message in messages]
            self._publisher.discard_acknowledgements()
            self.sample_index += workload.block_samples
        return published_s

    def read_cpu_seconds(self):
        return {name: sum(process.cpu_times()[:2]) for name, process in self.processes.items()}

    def assert_no_loss(self):
        """Assert that every message was analysed; return the last rig's status."""
        for rig in self.workload.topic_roots:
            message_count = self.message_count // self.workload.rig_count
            status = wait_until_processed(self.daemon, message_count, rig)
            assert not (status["rejected"] or status["gaps"] or status["errors"]), (
                self.daemon.read_log()
            )
        return status

    def _publish(self, topic, payload):
        published_s = time.monotonic()
        self._publisher.publish(topic, payload)
        self.message_count += 1
        return published_s

    def _start_reference_script(self, stack, mode):
        arguments = [
            "-m",
            "benchmarks.plain_script",
            mode,
            str(self.broker.port),
            self.influxdb.url,
        ]
        process = stack.enter_context(
            subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE)
        )
        stack.callback(process.kill)
        assert process.stdout.readline(), f"the {mode} script did not start"
        return psutil.Process(process.pid)


class StopListener:
    """Subscribes to the MQTT hook's topics, as a rig's controller does."""

    def __init__(self, client):
        self.raised_events = []
        """Of kind `limit`."""
        self.stop_received_s = {}
        """By alarm id: when a stop request first named it."""
        client.on_message = self._on_message
        client.subscribe([("shm-daemon/pit/stop", 1), ("shm-daemon/pit/alarm", 1)])

    def _on_message(self, _client, _data, message):
        received_s, body = time.monotonic(), json.loads(message.payload)
        if body.get("stop"):
            for alarm in body["alarms"]:
                self.stop_received_s.setdefault(alarm["id"], received_s)
        elif (body.get("kind"), body.get("state")) == ("limit", "raised"):
            self.raised_events.append(body)


def measure_cpu(name, workload, duration_s):
    with ExitStack() as stack:
        bench = BenchmarkRig(stack, workload)
        bench.stream_signal(WARM_UP_S)
        start_cpu_s = bench.read_cpu_seconds()
        start_s = time.monotonic()
        bench.stream_signal(duration_s)
        overrun_s = time.monotonic() - start_s - duration_s
        final_lag_s = max(get_status(bench.daemon, rig)["lag_s"] for rig in workload.topic_roots)
        time.sleep(SINK_DELAY_S)
        status = bench.assert_no_loss()
        cores = {k: (v - start_cpu_s[k]) / duration_s for k, v in bench.read_cpu_seconds().items()}
        process_status = Path(f"/proc/{bench.daemon.process.pid}/status").read_text()
        peak_mb = int(process_status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        assert bench.influxdb.query("SELECT count(kl) FROM detection")
        if "monitor" in workload.reference_scripts:  # a script that falls behind would look cheap
            (written,) = bench.influxdb.query("SELECT count(kl) FROM detection", "plain")
            assert written["count"] >= duration_s * workload.channel_count
        (lag,) = bench.influxdb.query("SELECT max(lag_s) FROM daemon")
        message_rate_hz = bench.message_count / (duration_s + WARM_UP_S)
        print(
            f"{name}: {workload.rig_count} × {workload.channel_count} channels at "
            f"{workload.rate_hz} Hz in "
            f"{workload.payload_type}, {message_rate_hz:.0f} messages a second; "
            f"{status['condition']}\n"
            f"  daemon: {cores['daemon']:.3f} cores, at most {peak_mb:.0f} MB, "
            f"lag at most {lag['max']:.2f} s and finally {final_lag_s:.2f} s; "
            f"the publisher ended {overrun_s:.2f} s late"
        )
        for mode in workload.reference_scripts:
            ratio = cores["daemon"] / cores[mode]
            print(f"  {mode}: {cores[mode]:.3f} cores; the daemon takes {ratio:.2f} times that")
        bench.daemon.kill()
        start_s = time.monotonic()
        bench.daemon.start()
        print(f"  restart after kill -9, until /healthz is 200: {time.monotonic() - start_s:.1f} s")


def inject_event(bench, listener, rows, rng):
    """Amplify the channels `rows` from a random sample on; return the stop's latency in seconds."""
    workload, event_count = bench.workload, len(listener.raised_events)
    onset = bench.sample_index + int((EVENT_LEAD_S + rng.random()) * workload.rate_hz)
    end = onset + int(EVENT_DURATION_S * workload.rate_hz)

    def amplify_block(samples, index):
        samples[rows, max(onset - index, 0) : max(end - index, 0)] *= EVENT_GAIN

    published_s = bench.stream_signal(EVENT_LEAD_S + 2, modify_block=amplify_block)
    event = wait_until(lambda: listener.raised_events[event_count:])[0]
    received_s = wait_until(lambda: listener.stop_received_s.get(event["id"]))
    # The alarm has the time of the deciding block's end, and lists the channels up to that message.
    event_index = (event["time"] - bench.start_s) * workload.rate_hz
    block_index = int(event_index - 2) // workload.block_samples * workload.block_samples
    listed = [workload.channels.index(name) for name in event["details"]["channels"]]
    # If some were overloaded in the block before, the latency counts from the first message.
    is_unambiguous = len(listed) == 1 or sorted(listed) == list(range(len(listed)))
    return received_s - published_s[block_index][max(listed) if is_unambiguous else 0]


def clear_alarms(bench, alarm_id, speedup):
    """Acknowledge and stream healthy signal until no limit alarm is open; await the capture."""
    while alarms := [a for a in get_status(bench.daemon)["alarms"] if a["kind"] == "limit"]:
        for alarm in alarms:
            if alarm["state"] == "raised":
                post_command(bench.daemon, "ack", alarm_id=alarm["id"])
        bench.stream_signal(1, speedup)
        wait_until_processed(bench.daemon, bench.message_count)
    # A capture that an earlier alarm opened is saved under this alarm's name too.
    wait_until((bench.daemon.state_dir / "pit" / "captures" / f"{alarm_id}.npz").exists, 120)


def measure_latency(name, limits, event_count, speedup):
    """With `limits`, each event is on one random channel; without, it is on all of them."""
    rng, latencies_ms = np.random.default_rng(2), []
    with ExitStack() as stack:
        bench = BenchmarkRig(stack, LATENCY_WORKLOAD, limits, has_mqtt_hook=True)
        listener = StopListener(bench.connect_client(stack))
        bench.stream_signal(WARM_UP_S)
        for _ in range(event_count):
            rows = rng.integers(bench.workload.channel_count) if limits else slice(None)
            latencies_ms.append(1000 * inject_event(bench, listener, rows, rng))
            clear_alarms(bench, listener.raised_events[-1]["id"], speedup)
        bench.assert_no_loss()
    median_ms, high_ms = np.percentile(latencies_ms, [50, 99])
    print(
        f"{name}: deciding message to stop request, {event_count} events: median "
        f"{median_ms:.0f} ms, 99th percentile {high_ms:.0f} ms, maximum {max(latencies_ms):.0f} ms"
    )


def main():
    rows = [*CPU_WORKLOADS, *LATENCY_LIMITS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows, help=", ".join(rows))
    parser.add_argument("--seconds", type=int, default=20, help="of each CPU row")
    parser.add_argument("--events", type=int, default=100, help="of each latency row")
    parser.add_argument(
        "--speedup", type=float, default=8, help="of the signal that clears an event's alarm"
    )
    arguments = parser.parse_args()
    for name in arguments.rows:
        if name in LATENCY_LIMITS:
            measure_latency(name, LATENCY_LIMITS[name], arguments.events, arguments.speedup)
        else:
            measure_cpu(name, CPU_WORKLOADS[name], arguments.seconds)


if __name__ == "__main__":
    main()
