"""The PUBACKs that a rig has yet to send. Each is due once its message is on disk."""

import time
from collections import deque
from collections.abc import Iterable

from shm_daemon.common.paho_client import ReceivingClient
from shm_daemon.storage.wal import WriteAheadLog

RECEIVE_MAXIMUM = 30_000
"""The unacknowledged messages that the broker may send: under half of the 65535 packet ids."""
MAX_IN_FLIGHT_BYTES = 128_000_000
"""Half of `max_inflight_bytes` in the shipped mosquitto.conf."""
_MIN_BROKER_WINDOW, _STALL_TIMEOUT_S = 10, 10.0
"""With so many unacknowledged and none new for so long, the broker's window is full (empirical)."""
_PEAK_PERIOD_S = 1.0
"""The peak count of unacknowledged messages is that of the last one or two such periods."""


class AckTracker:
    """For one connection: on another, the same packet ids may mean other messages."""

    def __init__(
        self,
        client: ReceivingClient,
        log: WriteAheadLog,
        max_in_flight_bytes: int,
        *,
        can_defer: bool,
    ) -> None:
        """`can_defer` is whether the broker's window is wide enough to bridge a full disk."""
        self._client, self._log = client, log
        self._max_in_flight_bytes, self._can_defer = max_in_flight_bytes, can_defer
        self._pending: deque[tuple[int, int]] = deque()
        """Each packet id, and the offset up to which the log must be synced for it."""
        self._last_received_s = 0.0
        self._acks_unsynced = False
        self._peak_count = self._previous_peak_count = 0
        self._peak_period_end_s = 0.0
        self.is_window_full = False
        """Whether exactly `estimated_window` are pending, so that the broker may be waiting."""

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    @property
    def estimated_window(self) -> int:
        """The most unacknowledged messages that the broker has recently sent.

        Receive Maximum is only an upper bound: RabbitMQ stops at 10, EMQX at 32, HiveMQ at 50.
        """
        return max(self._peak_count, self._previous_peak_count, _MIN_BROKER_WINDOW)

    def add_pending(self, packet_ids: Iterable[int], offset: int) -> None:
        """Acknowledge `packet_ids` once the log is synced to `offset`. An id of 0 is QoS 0."""
        self._pending += ((packet_id, offset) for packet_id in packet_ids if packet_id)
        self._last_received_s = now_s = time.monotonic()
        self.is_window_full = self.pending_count == self.estimated_window
        if now_s > self._peak_period_end_s:
            self._previous_peak_count, self._peak_count = self._peak_count, 0
            self._peak_period_end_s = now_s + _PEAK_PERIOD_S
        self._peak_count = max(self._peak_count, self.pending_count)

    def send_due_acks(self) -> None:
        """Acknowledge what is on disk; on a full disk, all, once the broker would stop sending."""
        log, pending = self._log, self._pending
        self._acks_unsynced = bool(log.error) and (
            self._acks_unsynced or self._must_stop_deferring()
        )
        due_offset = log.end_offset if self._acks_unsynced else log.synced_offset
        if pending and pending[0][1] <= due_offset:
            self.is_window_full = False
            packet_ids = []
            while pending and pending[0][1] <= due_offset:
                packet_ids.append(pending.popleft()[0])
            self._client.acknowledge_messages(packet_ids)

    def _must_stop_deferring(self) -> bool:
        """Return whether the broker is about to stop sending for want of acknowledgements."""
        pending_bytes = self._log.end_offset - self._pending[0][1] if self._pending else 0
        idle_s = time.monotonic() - self._last_received_s
        return (
            not self._can_defer
            or self.pending_count > RECEIVE_MAXIMUM / 2
            or pending_bytes > self._max_in_flight_bytes
            or (self.pending_count >= _MIN_BROKER_WINDOW and idle_s > _STALL_TIMEOUT_S)
        )
