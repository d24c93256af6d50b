"""Decoding the log into recordings, and the choice and thinning of excerpts."""

import json
import struct
import time

import numpy as np
import pytest

from shm_daemon.common.serialization import pack
from shm_daemon.config.model import RigConfig
from shm_daemon.recordings.composition import Part, compose_recording
from shm_daemon.recordings.recording import Recording
from shm_daemon.records.cycles import Cycle
from shm_daemon.records.inputs import Message, Tick
from shm_daemon.records.results import Result
from shm_daemon.service import history_writer
from shm_daemon.service.excerpts import MAX_EXCERPT_DUTY, Excerpt, ExcerptSchedule
from shm_daemon.service.health import ErrorReporter
from shm_daemon.service.raw_signal import SignalDecoder
from shm_daemon.storage.raw_history import ExcerptDirectory
from shm_daemon.storage.store import CommitState
from shm_daemon.storage.wal import WriteAheadLog
from shm_daemon.storage.wal_segments import Batch, Frame, read_stored_frames
from tests.servers import wait_until
from tests.web.fixtures import make_detection

RATE_HZ, BLOCK_SAMPLES, START_S = 1000, 500, 1_767_225_600
CONFIG = RigConfig(streams=[{"type": "cpsens", "topic": "cpsens/#"}])
WINDOW_BYTES = 1000


def read_samples(recording):
    return np.hstack([block.samples for block in recording.read_blocks(333)])


def make_messages(signal, is_sent):
    """Return the metadata, and then the blocks of `signal` [channel, sample] that are sent."""
    metadata = json.dumps({"Data": {"Type": "float"}, "Analysis chain": [{"Sampling": RATE_HZ}]})
    topics = [f"cpsens/daq/1/{row}/acc/raw" for row in range(len(signal))]
    messages = [Message(f"{topic}/metadata", metadata.encode(), 0.0) for topic in topics]
    for block, row in np.argwhere(is_sent.T).tolist():
        index = block * BLOCK_SAMPLES
        seconds, milliseconds = divmod(index, RATE_HZ)
        header = struct.pack("<HHQQQ", 28, 1, START_S + seconds, milliseconds * 10**6, index)
        payload = header + signal[row, index : index + BLOCK_SAMPLES].tobytes()
        messages.append(Message(f"{topics[row]}/data", payload, 0.0))
    return messages


@pytest.mark.parametrize("seed", range(10))
def test_sources_of_one_clock_are_merged_and_their_lost_blocks_are_nan(tmp_path, seed):
    rng, block_count, lost_block = np.random.default_rng(seed), 120, 60
    signal = rng.normal(size=(4, block_count * BLOCK_SAMPLES)).astype(np.float32)
    is_sent = rng.random((4, block_count)) > 0.1
    is_sent[0], is_sent[:, [0, 1, lost_block - 2, lost_block - 1]] = True, True
    is_sent[:, [lost_block + 1, lost_block + 2, -2, -1]], is_sent[:, lost_block] = True, False
    is_sent[:2, 0] = is_sent[3:, -1] = False  # the range begins and ends within an instant
    frames = [Frame(0, 1, Batch(0.0, make_messages(signal, is_sent), ()))]
    with (tmp_path / "spool").open("w+b") as spool:
        before, after = SignalDecoder(CONFIG, {}, spool).decode_frames(frames)
        expected = np.where(is_sent.repeat(BLOCK_SAMPLES, 1), signal, np.nan)
        for recording, first, stop in (before, 1, lost_block), (after, lost_block + 1, -1):
            assert recording.channels == tuple(f"daq/1/{row}" for row in range(4))
            assert recording.start_s == START_S + first * BLOCK_SAMPLES / RATE_HZ
            part = expected[:, first * BLOCK_SAMPLES : stop * BLOCK_SAMPLES]
            np.testing.assert_array_equal(read_samples(recording), part)


@pytest.mark.parametrize("seed", range(20))
def test_composed_recording_equals_its_parts_written_into_one_array(seed):
    rng, margin, count = np.random.default_rng(seed), 3000, 2000
    expected, parts = np.full((3, count + 2 * margin), np.nan), []
    for start in np.sort(rng.integers(-1000, count + 500, 6)).tolist():
        row, samples = rng.integers(3), rng.normal(size=rng.integers(1, 1500))
        expected[row, margin + start : margin + start + len(samples)] = samples
        parts.append(Part(start, Recording.from_arrays(samples, RATE_HZ, ["abc"[row]])))
    actual = read_samples(compose_recording(parts, "abc", count))
    np.testing.assert_array_equal(actual, expected[:, margin:-margin])


def test_stored_frames_are_read_without_changing_the_files_and_a_hole_is_marked(tmp_path):
    log = WriteAheadLog(tmp_path, 16_000)
    end_offsets = [log.append([Tick(float(second))]) for second in range(200)]
    _, lost_path, *_, last_path = sorted(tmp_path.iterdir())
    lost_path.unlink()
    with last_path.open("ab") as file:
        file.write(b"a frame that is being written")
    size_bytes = last_path.stat().st_size
    frames = list(read_stored_frames(tmp_path, end_offsets[4], np.inf))
    assert [frame.stop for frame in frames[:-1]] == [frame.start for frame in frames[1:]]
    assert (frames[0].start, frames[-1].stop) == (end_offsets[4], end_offsets[-1])
    assert sum(frame.batch is None for frame in frames) == 1
    assert last_path.stat().st_size == size_bytes


def schedule_excerpts(speeds_rpm, budget_bytes=1e9, cycle_windows=0, window_bytes=WINDOW_BYTES):
    """Return the label and the first and last window of each excerpt, for a window each second."""
    schedule = ExcerptSchedule()
    for index, rpm in enumerate(speeds_rpm):
        records = [make_detection(["a"], rpm=rpm)]
        records += [Cycle(1, rpm)] if cycle_windows and index % cycle_windows == 0 else []
        results = [Result("disc", index, record) for record in records]
        schedule.update(results, CommitState(index * window_bytes), index, 1.0, budget_bytes)
    return [
        (excerpt.label, excerpt.start_offset // window_bytes, excerpt.stop_offset // window_bytes)
        for excerpt in schedule.finished
    ]


def test_every_dwell_has_an_excerpt_and_a_slow_ramp_none():
    dwells_rpm = [6000, 7000, 8000, 9000, 10_000, 11_000, 6000]
    excerpts = schedule_excerpts(np.repeat(dwells_rpm, 12).tolist())
    assert [(start, stop) for _, start, stop in excerpts] == [(n, n + 3) for n in range(0, 84, 12)]
    labelled_rpm = [int(label.removesuffix("rpm")) for label, *_ in excerpts]
    assert labelled_rpm == pytest.approx(dwells_rpm, rel=0.011)
    assert not schedule_excerpts((6000 * 1.004 ** np.arange(200)).tolist())


@pytest.mark.parametrize(("window_bytes", "interval_s"), [(10**6, 60), (50 * 10**6, 300)])
def test_excerpts_are_rarer_at_a_high_data_rate(window_bytes, interval_s):
    excerpts = schedule_excerpts([6000] * 700, 4e9, window_bytes=window_bytes)
    assert {*np.diff([start for _, start, _ in excerpts])} == {interval_s}


def test_entire_cycles_are_taken_and_less_often_as_the_test_outgrows_the_budget():
    speeds_rpm = np.resize(np.linspace(3000, 9000, 10), 8000).tolist()
    excerpts = schedule_excerpts(speeds_rpm, 100 * WINDOW_BYTES, cycle_windows=10)
    assert {(label, stop - start) for label, start, stop in excerpts} == {("cycle", 10)}
    intervals = np.diff([start for _, start, _ in excerpts])
    assert intervals[0] == 10 / MAX_EXCERPT_DUTY
    assert intervals[-1] > 3 * intervals[0]


def write_excerpts(directory, article, label, offsets):
    for offset in offsets:
        path = directory.get_path(article, offset, label, 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))


def list_offsets(directory, pattern):
    return sorted(int(path.name[:20]) for path in directory.directory.glob(pattern))


def test_thinning_spreads_the_excerpts_and_keeps_each_speed_and_the_latest_article(tmp_path):
    directory = ExcerptDirectory(tmp_path)
    for number in range(30):
        write_excerpts(directory, f"earlier-{number}", "6000rpm", [2 * number, 2 * number + 1])
    write_excerpts(directory, "latest", "6000rpm", range(1000, 2001, 10))
    write_excerpts(directory, "latest", "9000rpm", [1001])
    assert directory.thin_excerpts(4000) == 4000
    offsets = list_offsets(directory, "latest/*.6000rpm.*")
    assert (offsets[0], offsets[-1], len(offsets)) == (1000, 2000, 19)
    assert np.diff(offsets).max() <= 2 * 1000 / len(offsets)
    assert list_offsets(directory, "latest/*.9000rpm.*") == [1001]


@pytest.mark.parametrize(("free_bytes", "is_kept"), [(10**11, True), (10**8, False)])
def test_history_is_trimmed_on_a_nearly_full_disk(tmp_path, monkeypatch, free_bytes, is_kept):
    monkeypatch.setattr(history_writer, "measure_free_bytes", lambda _directory: free_bytes)
    log = WriteAheadLog(tmp_path / "log", 10**6)
    log.append([Tick(0.0)])
    writer = history_writer.HistoryWriter(tmp_path, CONFIG, log, ErrorReporter("pit"))
    assert (writer.get_oldest_offset() < log.end_offset) == is_kept
    writer.close()


@pytest.mark.parametrize("cause", ["backlog_is_processed", "log_moves_on", "writer_closes"])
def test_excerpt_waits_during_a_backlog_and_is_not_lost(tmp_path, monkeypatch, cause):
    monkeypatch.setattr(history_writer, "_MAX_BACKLOG_BYTES", 1000)
    signal = np.random.default_rng(0).normal(size=(2, 4 * BLOCK_SAMPLES)).astype(np.float32)
    log = WriteAheadLog(tmp_path / "log", 10**6)
    stop_offset = log.append(make_messages(signal, np.ones((2, 4), bool)))
    excerpt = Excerpt("article", "no-speed", 0, pack({}), 0.0, None, stop_offset)
    writer = history_writer.HistoryWriter(tmp_path, CONFIG, log, ErrorReporter("pit"))
    writer.write_due_files(CommitState(), ExcerptSchedule(finished=[excerpt]))
    time.sleep(0.3)
    list_paths = ExcerptDirectory(tmp_path).list_paths
    assert not list_paths()

    if cause == "backlog_is_processed":
        log.consumed_offset = stop_offset
    elif cause == "log_moves_on":
        log.append([Message("other", bytes(log.budget_bytes // 2), 0.0)])
    else:
        writer.close()
    wait_until(list_paths)
    writer.close()
    np.testing.assert_array_equal(np.load(list_paths()[0])["samples"].T, signal)
