"""The standby against the full monitor, on what follows a restart."""

import numpy as np
import pytest
from msgspec.structs import replace

from shm_daemon.analyzers.artifacts import ModelArtifacts
from shm_daemon.analyzers.protection.standby import StandbyAnalyzer
from shm_daemon.config.rig import RigSettings
from shm_daemon.monitor.monitor import RigMonitor
from shm_daemon.monitor.state import TransientState
from shm_daemon.records.alarms import AlarmEvent
from shm_daemon.records.inputs import SpeedReading
from shm_daemon.service.standby_protection import BlockMonitor
from tests.monitor.fixtures import copy_state, feed_inputs, select_records
from tests.protection import scenarios


def list_stops(monitor, inputs):
    events = select_records(feed_inputs(monitor, inputs), AlarmEvent)
    return [e.id for e in events if (e.kind, e.level, e.state) == ("limit", "critical", "raised")]


def compare_after_restart(inputs, restart_index, baseline=None):
    """Return the stops from `restart_index` on of the full monitor, and those of the standby."""
    monitor = RigMonitor("pit", RigSettings(), ModelArtifacts(baseline))
    assert not list_stops(monitor, inputs[:restart_index])
    state = replace(copy_state(monitor), transient=TransientState())
    arguments = RigSettings(), ModelArtifacts(), state, monitor.baselines, [StandbyAnalyzer]
    standby = BlockMonitor("pit", *arguments)
    return list_stops(monitor, inputs[restart_index:]), list_stops(standby, inputs[restart_index:])


@pytest.mark.parametrize("restart_index", [0, 20, 30])
@pytest.mark.parametrize(
    "scenario", [*scenarios.OVERLOADS, *scenarios.SENSOR_FAULTS], ids=lambda s: s.__name__
)
def test_standby_requests_the_same_stops(scenario, restart_index):
    blocks = scenario(np.random.default_rng(restart_index)).make_blocks()
    expected, actual = compare_after_restart(blocks, restart_index)
    assert actual == expected


def test_return_of_sensor_power_is_no_rise():
    stream = scenarios.make_stream(np.random.default_rng(0), 6.0)
    stream.samples[:, stream.onset : stream.onset + 3 * scenarios.RATE_HZ] *= 0.03
    restart_index = stream.onset // scenarios.BLOCK_SAMPLES + 1
    assert compare_after_restart(stream.make_blocks(), restart_index) == ([], [])


def test_speed_that_is_reported_rarely_is_awaited(get_baseline):
    stream, inputs = scenarios.make_stream(np.random.default_rng(0), 12.0), []
    stream.samples *= 9
    for index, block in enumerate(stream.make_blocks("none")):
        inputs += [SpeedReading(block.time_s, 3 * scenarios.RPM)] * (index % 16 == 0) + [block]
    assert compare_after_restart(inputs, 36, get_baseline("rpm")) == ([], [])
