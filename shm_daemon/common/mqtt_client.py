"""Broker settings, and the creation and connection of every MQTT client."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote

from pydantic import AnyUrl, BeforeValidator, Field, SecretStr, UrlConstraints, model_validator

from shm_daemon.common.tls import create_tls_context
from shm_daemon.errors import InputError
from shm_daemon.settings import ConfigPath, Name, Settings

if TYPE_CHECKING:
    from paho.mqtt.client import Client
    from paho.mqtt.reasoncodes import ReasonCode

    from shm_daemon.common.paho_client import PatchedClient

KEEPALIVE_S = 15
CONNECT_TIMEOUT_S = 5.0
_MIN_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S = 1, 5
"""The bounds of paho's exponential backoff."""
_DEFAULT_PORT, _DEFAULT_TLS_PORT = 1883, 8883
_MAX_PACKET_BYTES = 2**28 - 1
"""The largest remaining length that an MQTT header can encode."""

BrokerUrl = Annotated[AnyUrl, UrlConstraints(allowed_schemes=["mqtt", "mqtts"], host_required=True)]


class BrokerSettings(Settings):
    """A broker's address, protocol version and credentials."""

    url: BrokerUrl = Field(AnyUrl("mqtt://127.0.0.1:1883"), repr=False)
    """`mqtt://host:port`, or `mqtts://host:port` for TLS. The broker's certificate is verified."""
    version: Annotated[Literal["5", "3.1.1"], BeforeValidator(str)] = "5"
    """The MQTT version. With 3.1.1, only the broker can limit the messages in flight."""
    username: str | None = None
    """The user name, if the broker requires authentication."""
    password: SecretStr | None = None
    """The user's password. Preferably read it from the environment, as `${NAME}`."""
    ca_file: ConfigPath | None = None
    """The CA that signed the broker's certificate (PEM). Default: the system's CAs."""
    cert_file: ConfigPath | None = None
    """A client certificate (PEM)."""
    key_file: ConfigPath | None = None
    """The client certificate's unencrypted key (PEM), unless `cert_file` holds it too."""

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if not self.uses_tls and (self.ca_file or self.cert_file):
            raise ValueError("certificates are given, so the url must start with mqtts://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        if self.password and not (self.username or self.url.username):
            raise ValueError("password needs a username")
        return self

    @property
    def uses_tls(self) -> bool:
        return self.url.scheme == "mqtts"

    @property
    def host(self) -> str:
        return str(self.url.host).strip("[]")

    @property
    def port(self) -> int:
        return self.url.port or (_DEFAULT_TLS_PORT if self.uses_tls else _DEFAULT_PORT)

    @property
    def address(self) -> str:
        """The URL without credentials, for messages."""
        return f"{self.url.scheme}://{self.url.host}:{self.port}"


class MqttSettings(BrokerSettings):
    """The broker that delivers the rigs' data."""

    client_id: Name | None = None
    """Each rig connects as `<client_id>-<rig>`. Default: a random id, kept with the rig's state."""
    max_payload_bytes: int = Field(16 * 2**20, ge=1024, le=_MAX_PACKET_BYTES)
    """A larger message is counted and skipped."""


class BrokerLimits(NamedTuple):
    """What a broker's CONNACK allows. The defaults are those of MQTT 5, section 3.2.2.3."""

    max_qos: int = 2
    can_retain: bool = True
    max_packet_bytes: int = _MAX_PACKET_BYTES
    receive_maximum: int = 65535
    session_expiry_s: int | None = None
    """None if the broker accepts the client's."""

    @classmethod
    def from_connack(cls, properties: object) -> Self:
        names = "MaximumQoS RetainAvailable MaximumPacketSize ReceiveMaximum SessionExpiryInterval"
        defaults = zip(names.split(), cls(), strict=True)
        return cls._make(getattr(properties, name, default) for name, default in defaults)


class ConnectionRefused(InputError):
    """The broker answered CONNECT with the failure `reason`, or not at all if that is None."""

    def __init__(self, settings: BrokerSettings, reason: ReasonCode | None) -> None:
        super().__init__(describe_connect_failure(settings, reason))
        self.reason = reason


def make_client(
    settings: BrokerSettings,
    client_id: str = "",
    *,
    persistent_session: bool = False,
    auto_reconnect: bool = False,
) -> PatchedClient:
    """Create an unconnected paho client with the credentials and TLS options of `settings`.

    With `persistent_session`, it is a `ReceivingClient`, and on MQTT 3.1.1 the broker is asked
    to keep the session. With `auto_reconnect`, paho reconnects after a failure and resends
    the unacknowledged messages.
    """
    from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

    from shm_daemon.common.paho_client import PatchedClient, ReceivingClient, patch_paho

    patch_paho()
    is_v5 = settings.version == "5"
    client = (ReceivingClient if persistent_session else PatchedClient)(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=None if is_v5 else not persistent_session,
        protocol=MQTTProtocolVersion.MQTTv5 if is_v5 else MQTTProtocolVersion.MQTTv311,
        # This also lets paho replace the socket, to fall back to MQTT 3.1.
        reconnect_on_failure=auto_reconnect,
    )
    client.connect_timeout = CONNECT_TIMEOUT_S
    client.reconnect_delay_set(_MIN_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S)
    if username := settings.username or unquote(settings.url.username or ""):
        url_password = unquote(settings.url.password or "") or None
        client.username_pw_set(
            username, settings.password.get_secret_value() if settings.password else url_password
        )
    if settings.uses_tls:
        client.tls_set_context(_create_broker_tls_context(settings))
    return client


def _create_broker_tls_context(settings: BrokerSettings) -> ssl.SSLContext:
    """Create a TLS context with the CA and the client certificate, or raise InputError."""
    try:
        context = create_tls_context(settings.ca_file)
    except OSError as error:
        raise InputError(f"mqtt.ca_file: cannot use {settings.ca_file}: {error}") from error
    if settings.cert_file:
        try:  # an empty password keeps OpenSSL from prompting at the terminal
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
        except OSError as error:
            raise InputError(
                f"mqtt.cert_file: cannot use {settings.cert_file} with its key: {error}"
            ) from error
    return context


def connect_client(client: PatchedClient, settings: BrokerSettings) -> BrokerLimits:
    """Connect and start paho's network thread. Raise InputError unless the broker accepts."""
    connacks: SimpleQueue[tuple[ReasonCode | None, object]] = SimpleQueue()
    client.on_connect = lambda _c, _d, _f, reason, properties: connacks.put((reason, properties))
    try:
        client.connect(settings.host, settings.port, KEEPALIVE_S)
    except OSError as error:
        raise InputError(f"cannot reach the broker at {settings.address}: {error}") from error
    client.loop_start()
    try:
        reason, properties = connacks.get(timeout=CONNECT_TIMEOUT_S)
    except Empty:
        reason = properties = None
    if reason is None or reason.is_failure:
        disconnect_client(client)
        raise ConnectionRefused(settings, reason)
    limits = BrokerLimits.from_connack(properties)
    client.limit_inflight_messages(limits.receive_maximum)
    return limits


def disconnect_client(client: Client) -> None:
    """Disconnect and stop paho's network thread."""
    client.disconnect()
    with suppress(AttributeError):  # paho's exiting thread clears the attribute that is joined
        client.loop_stop()


@contextmanager
def open_connection(settings: BrokerSettings) -> Iterator[Client]:
    """Yield a connected client that reconnects automatically; disconnect it on exit."""
    client = make_client(settings, auto_reconnect=True)
    connect_client(client, settings)
    try:
        yield client
    finally:
        disconnect_client(client)


def describe_connect_failure(settings: BrokerSettings, reason: ReasonCode | None) -> str:
    """Return the error message for a CONNACK with `reason`, or for no CONNACK if that is None."""
    if reason is None:
        return (
            f"{settings.address} did not answer in MQTT {settings.version}; check mqtt.version, "
            "and whether it needs TLS or a client certificate"
        )
    return f"the broker at {settings.address} refused the connection: {reason}"
