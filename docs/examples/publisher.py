"""Bridge an acquisition loop to shm-daemon: python publisher.py [HOST [PORT]]"""

import argparse
import json
import time
from collections import deque

import numpy as np
import paho.mqtt.client as mqtt

RATE_HZ, BLOCK_SAMPLES, CHANNELS = 20_000, 5_000, ["rim", "web"]


def acquire_block():
    """Put your driver's read here: wait for a block, and return [channel, sample] and the rpm."""
    time.sleep(-time.time() % (BLOCK_SAMPLES / RATE_HZ))
    return np.random.default_rng().normal(size=(len(CHANNELS), BLOCK_SAMPLES)), 2000.0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("host", nargs="?", default="127.0.0.1", help="the broker's (%(default)s)")
parser.add_argument("port", nargs="?", default=1883, type=int, help="its port (%(default)s)")
broker = parser.parse_args()
print(f"publishing to {broker.host}:{broker.port} whenever it answers; Ctrl-C ends it", flush=True)

client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
client.max_queued_messages_set(2000)  # bounds memory if the broker hangs
client.reconnect_delay_set(1, 5)
client.connect_async(broker.host, broker.port, keepalive=15)
client.loop_start()  # connects, sends and reconnects in the background
pending = deque(maxlen=1000)  # the newest blocks, while the broker is unreachable
start_s, index = time.time(), 0
while True:
    samples, rpm = acquire_block()  # with a keyphasor channel named "tach", leave rpm out
    block = {"time": start_s + index / RATE_HZ, "index": index, "fs": RATE_HZ, "rpm": rpm}
    block["channels"] = dict(zip(CHANNELS, samples.tolist(), strict=True))
    pending.append(json.dumps(block))
    # As it reconnects, paho lets a block overtake its queue.
    while pending and client.is_connected():
        client.publish("shm/pit-1/vibration", pending.popleft(), qos=1)
    index += BLOCK_SAMPLES
