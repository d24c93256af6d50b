"""What the daemon is measured against: `python -m benchmarks.plain_script KIND PORT [INFLUX_URL]`.

`bare` only receives, `json` also parses, and `monitor` is the script that an engineer would write
in an afternoon for `cpsens` blocks at 51.2 kHz. None keeps anything on disk.
"""

import struct
import sys
from collections import defaultdict, deque

import msgspec
import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5

RATE_HZ, SEGMENT = 51_200, 4096


def monitor(influx_url):
    from hmmlearn.hmm import GaussianHMM
    from influxdb_client import InfluxDBClient, Point
    from scipy.signal import welch

    influx = InfluxDBClient(influx_url).api_client
    hmm = GaussianHMM(4)
    hmm.startprob_, hmm.transmat_ = np.full(4, 0.25), 0.96 * np.eye(4) + 0.01
    hmm.means_, hmm.covars_ = np.arange(4.0)[:, None] / 10, np.full((4, 1), 0.01)
    blocks, baselines, points, divergences, history = (
        defaultdict(list),
        {},
        [],
        [],
        deque(maxlen=100),
    )

    def take(topic, payload):
        if not topic.endswith("/data"):
            return
        length, _, seconds, _, _ = struct.unpack_from("<HHQQQ", payload)
        blocks[topic].append(np.frombuffer(payload, np.float32, offset=length))
        if sum(map(len, blocks[topic])) < RATE_HZ:
            return
        psd = welch(np.concatenate(blocks.pop(topic)), RATE_HZ, nperseg=SEGMENT)[1]
        q = psd / psd.sum()
        p = baselines.setdefault(topic, q)
        kl, ks = float(np.sum(p * np.log2(p / q))), float(np.abs(np.cumsum(p - q)).max())
        point = Point("detection").tag("channel", topic).field("kl", kl).field("ks", ks)
        points.append(point.time(seconds * 10**9))
        divergences.append(kl)
        if not blocks:  # the last channel of this window
            history.append([max(divergences)])
            points.append(Point("state").field("level", int(hmm.predict(np.array(history))[-1])))
            influx.call_api(
                "/write",
                "POST",
                query_params=[("db", "plain")],
                header_params={"Content-Type": "text/plain"},
                body="\n".join(point.to_line_protocol() for point in points),
            )
            points.clear()
            divergences.clear()

    return take


def main(kind, port, *more):
    takers = {"bare": lambda _, __: None, "json": lambda _, payload: msgspec.json.decode(payload)}
    take = takers.get(kind) or monitor(*more)
    client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
    client.on_connect = lambda *_: client.subscribe("#", qos=1)
    client.on_subscribe = lambda *_: print("subscribed", flush=True)
    client.on_message = lambda _client, _data, message: take(message.topic, message.payload)
    client.connect("127.0.0.1", int(port))
    client.loop_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
