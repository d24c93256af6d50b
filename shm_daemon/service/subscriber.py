"""From the broker to the write-ahead log. A message is acknowledged once it is on disk."""

import logging
import select
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client, ConnectFlags, DisconnectFlags
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from shm_daemon.common import mqtt_client
from shm_daemon.common.paho_client import ReceivingClient
from shm_daemon.common.publish_reader import Publish, PublishReader
from shm_daemon.common.rate_limited_log import RateLimitedLogger
from shm_daemon.records.inputs import LoggedInput, Message, Tick
from shm_daemon.service.acks import MAX_IN_FLIGHT_BYTES, RECEIVE_MAXIMUM, AckTracker
from shm_daemon.service.faults import ServiceFault, ServiceFaultCode
from shm_daemon.service.session import Session
from shm_daemon.storage.wal import WriteAheadLog

logger = logging.getLogger(__name__)

MAX_TOPIC_LENGTH = 512
_MAX_MQTT_PACKET_BYTES = 2**28 - 1
_MIN_ACCEPTED_PACKET_BYTES = 2**27
"""Up to this size an oversized message arrives, and is counted. Beyond it, the broker drops it."""
_SESSION_EXPIRY_S = 7 * 86400
_RECONNECT_DELAY_S = 0.5
_TICK_PERIOD_S = 1.0

# Messages share a frame, since each frame wakes three threads. The values are empirical: they
# trade CPU time against the latency of a stop request.
_MAX_BATCH_S = 0.02
"""From the first message of a batch to its frame."""
_MAX_BATCH_BYTES = 4 * 2**20
_MIN_BATCHES_PER_BUDGET = 16
_HEAVY_BATCH_FRACTION = 1 / 8
"""Of the largest batch. Above it, the traffic counts as heavy for the next tick period."""
_HEAVY_LINGER_S = 0.002
"""In heavy traffic, a batch ends after a pause this long."""
_LIGHT_LINGER_S = 0.04
"""In light traffic, the next batch accumulates in the socket for this long."""
_REFILL_S = 0.03
"""After the PUBACKs for a full window, nothing lingers for this long: the broker may have more."""
_SYNC_PERIOD_S = 0.1
"""The pause between fsyncs, unless the broker's window is full."""
_MAX_UNSYNCED_IDLE_BYTES = 2**12
"""Of ticks, which no PUBACK waits for. They stay in memory until they are synced."""
_BACKPRESSURE_DELAY_S = 0.03


class Subscriber:
    """One rig's connection. It runs paho's loop itself, so that reading can wait for the disk."""

    def __init__(
        self,
        rig: str,
        settings: mqtt_client.MqttSettings,
        session: Session,
        log: WriteAheadLog,
        max_in_flight_bytes: int = MAX_IN_FLIGHT_BYTES,
    ) -> None:
        """Raises `InputError` if a certificate is unusable."""
        self._rig, self._settings, self._session, self._log = rig, settings, session, log
        self._max_in_flight_bytes = max_in_flight_bytes
        self._client_id = f"{settings.client_id or session.client_id}-{rig}"
        # MQTT 3.1.1 cannot widen the broker's window of 20 messages, so no PUBACK may linger.
        self._supports_receive_maximum = settings.version == "5"
        self._make_client()
        self._batch: list[LoggedInput] = []
        self._batch_packet_ids: list[int] = []
        self._batch_bytes = 0
        self._received_packet_ids: list[int] = []
        """Since the last frame, including those of rejected and redelivered messages."""
        self._awaits_suback = False
        self._closed, self._sync_requested = threading.Event(), threading.Event()
        self._sync_urgent, self._refill_deadline_s = threading.Event(), 0.0
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._outage_logger = RateLimitedLogger(logger)
        self._rejection_logger = RateLimitedLogger(logger)
        self._last_drained_s = self._last_tick_s = time.monotonic()
        self._last_heavy_batch_s = 0.0
        self.fault: ServiceFault | None = self._make_fault(ServiceFaultCode.NOT_CONNECTED)
        """None while subscribed."""
        self.rejected_count = self.redelivered_count = 0

    @property
    def lag_s(self) -> float:
        """For how long the broker has had messages that are not read yet."""
        unread_s = time.monotonic() - self._last_drained_s - _TICK_PERIOD_S
        return 0.0 if self.fault else max(unread_s, 0.0)

    def close(self) -> None:
        """Make both loops return."""
        self._closed.set()
        self._sync_requested.set()
        self._sync_urgent.set()
        self._wake_poller()

    def run_sync_loop(self) -> None:
        """Fsync the log on request until `close`. It has a thread, so that no window waits."""
        while self._sync_requested.wait():
            self._sync_urgent.clear()
            self._sync_requested.clear()
            if self._closed.is_set():
                return
            self._log.sync()
            self._wake_poller()
            if self._supports_receive_maximum:
                self._sync_urgent.wait(_SYNC_PERIOD_S)

    def run_receive_loop(self) -> None:
        """Connect, receive and reconnect until `close`."""
        self._session.load_recent_messages()
        self._log.sync()  # so that what the last run wrote may be acknowledged
        with self._wakeup_reader, self._wakeup_writer:
            while not self._closed.is_set():
                self._sync_requested.set()
                if not self._log.needs_backpressure:
                    self._run_connection()
                self._closed.wait(_RECONNECT_DELAY_S)

    def _wake_poller(self) -> None:
        with suppress(OSError):
            self._wakeup_writer.send(b".")

    def _make_fault(self, code: ServiceFaultCode, **parameters: object) -> ServiceFault:
        return ServiceFault(code, {"address": self._settings.address, **parameters})

    def _make_handshake_fault(self, reason: ReasonCode | None) -> ServiceFault:
        description = mqtt_client.describe_connect_failure(self._settings, reason)
        return self._make_fault(ServiceFaultCode.HANDSHAKE_FAILED, description=description)

    def _make_client(self) -> ReceivingClient:
        client = mqtt_client.make_client(self._settings, self._client_id, persistent_session=True)
        assert isinstance(client, ReceivingClient)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_disconnect = self._on_disconnect
        return client

    def _make_connect_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Client.connect` that only MQTT 5 has."""
        if self._settings.version != "5":
            return {}
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = _SESSION_EXPIRY_S
        properties.ReceiveMaximum = RECEIVE_MAXIMUM
        max_bytes = max(2 * self._settings.max_payload_bytes, _MIN_ACCEPTED_PACKET_BYTES)
        properties.MaximumPacketSize = min(max_bytes, _MAX_MQTT_PACKET_BYTES)
        return {"clean_start": False, "properties": properties}

    def _run_connection(self) -> None:
        """Connect, and receive until the connection ends; then set `fault` to the reason."""
        settings, previous_fault = self._settings, self.fault
        self._disconnect_reason = self._make_handshake_fault(None)
        client, options = self._make_client(), self._make_connect_options()
        try:
            client.connect(settings.host, settings.port, mqtt_client.KEEPALIVE_S, **options)
            self._receive_messages(client)
        except OSError as error:
            code = ServiceFaultCode.BROKER_UNREACHABLE
            self._disconnect_reason = self._make_fault(code, error=str(error))
        finally:
            client.disconnect()
        self.fault = self._disconnect_reason
        if self.fault != previous_fault and not self._closed.is_set():
            self._outage_logger.warn(f"{self._rig}: {self.fault}; retrying")

    def _receive_messages(self, client: ReceivingClient) -> None:
        if not isinstance(connection := client.socket(), socket.socket):
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        acks = AckTracker(
            client, self._log, self._max_in_flight_bytes, can_defer=self._supports_receive_maximum
        )
        reader = PublishReader(
            self._settings.max_payload_bytes, has_properties=self._settings.version == "5"
        )
        connect_deadline_s = time.monotonic() + mqtt_client.CONNECT_TIMEOUT_S
        while client.socket() and not self._closed.is_set():
            if self._log.needs_backpressure:
                self._sync_requested.set()
                self._closed.wait(_BACKPRESSURE_DELAY_S)
            else:
                self._receive_batch(client, connection, reader, acks)
            if acks.is_window_full:
                self._refill_deadline_s = time.monotonic() + _REFILL_S
            acks.send_due_acks()
            if client.want_write():
                client.loop_write()
            client.loop_misc()
            if not client.is_connected() and time.monotonic() > connect_deadline_s:
                return
        if self._closed.is_set():
            self._log.sync()
            acks.send_due_acks()

    def _receive_batch(
        self,
        client: ReceivingClient,
        connection: socket.socket,
        reader: PublishReader,
        acks: AckTracker,
    ) -> None:
        """Wait for messages, and append all that have arrived to the log as one frame."""
        next_tick_s = self._last_tick_s + _TICK_PERIOD_S - time.monotonic()
        is_readable = self._poll_socket(connection, max(next_tick_s, _MAX_BATCH_S))
        deadline_s = time.monotonic() + _MAX_BATCH_S
        max_bytes = min(_MAX_BATCH_BYTES, self._log.budget_bytes / _MIN_BATCHES_PER_BUDGET)
        can_linger = self._supports_receive_maximum and time.monotonic() > self._refill_deadline_s
        is_heavy = deadline_s - self._last_heavy_batch_s < _TICK_PERIOD_S
        while is_readable and self._batch_bytes < max_bytes and time.monotonic() < deadline_s:
            is_readable = client.receive_packets(reader, self._on_publish)
            if not client.socket():
                break
            if can_linger and is_heavy and not is_readable:
                self._mark_drained()
                time.sleep(_HEAVY_LINGER_S)
                is_readable = self._poll_socket(connection, 0)
        if not is_readable:
            self._mark_drained()
        if self._batch_bytes > max_bytes * _HEAVY_BATCH_FRACTION:
            self._last_heavy_batch_s, is_heavy = deadline_s, True
        is_light = self._received_packet_ids and not (is_readable or is_heavy)
        self._append_batch(acks)
        if acks.is_window_full:
            self._sync_urgent.set()
        elif can_linger and is_light:
            time.sleep(_LIGHT_LINGER_S)

    def _poll_socket(self, connection: socket.socket, timeout_s: float) -> bool:
        """Return whether `connection` is readable, after `timeout_s` or the next fsync at most."""
        if getattr(connection, "pending", int)():  # bytes that TLS has decrypted already
            return True
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        poller.register(self._wakeup_reader, select.POLLIN)
        ready = dict(poller.poll(timeout_s * 1000))
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        return connection.fileno() in ready

    def _mark_drained(self) -> None:
        """Add a tick if one is due: only with an empty socket has a silent stream sent nothing."""
        self._last_drained_s = time.monotonic()
        if self._last_drained_s - self._last_tick_s >= _TICK_PERIOD_S:
            self._last_tick_s = self._last_drained_s
            if not self.fault:
                self._batch.append(Tick(time.time()))

    def _append_batch(self, acks: AckTracker) -> None:
        log = self._log
        offset = log.append(self._batch, self._batch_packet_ids) if self._batch else log.end_offset
        received_ids = self._received_packet_ids
        if received_ids:
            acks.add_pending(received_ids, offset)
        is_sync_due = log.error or offset - log.synced_offset > _MAX_UNSYNCED_IDLE_BYTES
        if received_ids or (self._batch and (acks.pending_count or is_sync_due)):
            self._sync_requested.set()
        self._batch, self._batch_packet_ids, self._received_packet_ids = [], [], []
        self._batch_bytes = 0

    def _on_publish(self, packet: Publish) -> None:
        topic, payload, packet_id, is_dup, is_retained, size_bytes = packet
        if self._awaits_suback:  # it may be behind a long backlog
            self._awaits_suback, self.fault = False, None
        self._received_packet_ids.append(packet_id)
        try:
            message = Message(topic.decode(), payload, time.time(), is_retained)
        except UnicodeDecodeError:
            self._reject_message("its topic is not UTF-8")
            return
        max_bytes = self._settings.max_payload_bytes
        if len(message.topic) > MAX_TOPIC_LENGTH:
            self._reject_message(f"its topic is longer than {MAX_TOPIC_LENGTH} characters")
        elif size_bytes > max_bytes:
            self._reject_message(
                f"{message.topic} has {size_bytes} bytes, but mqtt.max_payload_bytes is {max_bytes}"
            )
        elif self._session.register_message(
            message, packet_id, is_dup=is_dup, is_retained=is_retained
        ):
            self._batch.append(message)
            self._batch_packet_ids.append(packet_id)
            self._batch_bytes += size_bytes
        else:
            self.redelivered_count += 1

    def _reject_message(self, reason: str) -> None:
        self.rejected_count += 1
        self._rejection_logger.warn(f"{self._rig}: skipped a message: {reason}")

    def _on_connect(
        self,
        client: Client,
        _data: object,
        flags: ConnectFlags,
        reason: ReasonCode,
        properties: object,
    ) -> None:
        if reason.is_failure:
            self._disconnect_reason = self._make_handshake_fault(reason)
            return
        self._disconnect_reason = self._make_fault(ServiceFaultCode.CONNECTION_LOST)
        self._awaits_suback, self._last_drained_s = True, time.monotonic()
        limits = mqtt_client.BrokerLimits.from_connack(properties)
        if limits.session_expiry_s is not None and limits.session_expiry_s < _SESSION_EXPIRY_S:
            self._outage_logger.warn(
                f"{self._rig}: the broker queues messages for only {limits.session_expiry_s} s "
                "while the daemon is down"
            )
        # QoS 1, not 2: Mosquitto does not resend an unacknowledged QoS 2 message to a new process.
        client.subscribe([(pattern, min(limits.max_qos, 1)) for pattern in self._session.filters])
        if not flags.session_present:
            self._session.reset_packet_ids()
        elif stale_filters := self._session.stale_filters:
            client.unsubscribe(stale_filters)  # second, so that no topic is missed in between

    def _on_subscribe(
        self, _client: Client, _data: object, _id: int, reasons: list[ReasonCode], _: object
    ) -> None:
        filters, address = self._session.filters, self._settings.address
        self._awaits_suback = False
        if denied := [f for f, reason in zip(filters, reasons, strict=False) if reason.is_failure]:
            code = ServiceFaultCode.SUBSCRIPTION_DENIED
            self.fault = self._make_fault(code, filters=", ".join(denied))
            logger.error("%s: %s", self._rig, self.fault)
            return
        if any(reason.value == 0 for reason in reasons):
            logger.warning("%s: the broker grants only QoS 0, so outages lose data", self._rig)
        self._session.confirm_subscription()
        self.fault = None
        logger.info("%s: subscribed to %s at %s", self._rig, ", ".join(filters), address)

    def _on_disconnect(
        self, _client: Client, _data: object, flags: DisconnectFlags, reason: ReasonCode, _: object
    ) -> None:
        was_connected = self._disconnect_reason.code is ServiceFaultCode.CONNECTION_LOST
        if was_connected and flags.is_disconnect_packet_from_server:
            code = ServiceFaultCode.DISCONNECTED
            self._disconnect_reason = self._make_fault(code, reason=str(reason))
