"""The contract that every built-in plugin fulfils."""

import asyncio
import logging
import socket
import ssl
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from shm_daemon.plugins import Point, Rejected, Sink, StatusHook, Unavailable, find_plugin
from tests.delivery.samples import SECRET, make_event
from tests.field_docstrings import read_field_docstrings
from tests.servers import HOST, Webhook, find_free_port

BUILT_IN = [
    (group, entry.name)
    for group in ("decoders", "sinks", "hooks")
    for entry in entry_points(group=f"shm_daemon.{group}")
    if entry.value.startswith("shm_plugins.")
]
SENDERS = sorted({name for group, name in BUILT_IN if group != "decoders"})
HTTP_PLUGINS = ["influxdb", "webhook"]


def make_plugin(name, port, scheme_suffix="", **options):
    """Return the plugin `name` that sends to `port`, with a secret wherever it can hold one."""
    authority = f"user:{SECRET}@{HOST}:{port}"
    connect = f"import socket; socket.create_connection(('{HOST}', {port})) # {SECRET}"
    keys = {
        "influxdb": {"url": f"http{scheme_suffix}://{authority}/{SECRET}", "database": "shm"},
        "webhook": {
            "url": f"http{scheme_suffix}://{authority}/{SECRET}?key={SECRET}",
            "secret": SECRET,
        },
        "mqtt": {"url": f"mqtt{scheme_suffix}://{authority}"},
        "apprise": {"url": f"json{scheme_suffix}://{authority}/{SECRET}"},
        "command": {"command": [sys.executable, "-Sc", connect]},
    }[name]
    return find_plugin("sinks" if name == "influxdb" else "hooks", name)(**keys | options)


def deliver_once(plugin):
    async def send():
        try:
            await plugin.send(make_event())
        finally:
            if isinstance(plugin, StatusHook):
                await plugin.close("pit")

    if isinstance(plugin, Sink):
        plugin.write([Point("m", {}, {"x": 1.0}, 1)])
    else:
        asyncio.run(send())


@pytest.fixture(scope="module")
def certificate(require_program, tmp_path_factory):
    require_program("openssl")
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    options = f"-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={HOST}".split()
    files = [
        "-addext",
        f"subjectAltName=IP:{HOST}",
        "-keyout",
        path.with_suffix(".key"),
        "-out",
        path,
    ]
    subprocess.run(["openssl", "req", *options, *files], check=True, capture_output=True)
    return path


@pytest.fixture
def https_server(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with Webhook(tls=context) as server:
        server.status = 204
        yield server


@pytest.mark.parametrize(("group", "name"), BUILT_IN)
def test_plugin_loads_documents_its_keys_and_rejects_others(group, name):
    plugin = find_plugin(group, name)
    assert plugin.__doc__
    assert plugin.model_fields.keys() <= read_field_docstrings(plugin).keys()
    with pytest.raises(ValueError, match="unknown key"):
        plugin(no_such_key=1)


@pytest.mark.parametrize("name", SENDERS)
def test_plugin_does_not_connect_before_first_use(name):
    with socket.create_server((HOST, 0)) as server:
        server.settimeout(0.05)
        make_plugin(name, server.getsockname()[1])
        with pytest.raises(TimeoutError):
            server.accept()


@pytest.mark.parametrize("name", SENDERS)
def test_outage_is_unavailable_and_shows_no_secret(name, caplog):
    caplog.set_level(logging.INFO)
    plugin = make_plugin(name, find_free_port())
    with pytest.raises(Unavailable) as failure:
        deliver_once(plugin)
    assert SECRET not in f"{failure.value} {plugin!r} {caplog.text}"


@pytest.mark.parametrize("name", HTTP_PLUGINS)
@pytest.mark.parametrize("status", [302, 400, 401, 404, 413, 422, 429, 500, 503])
def test_only_bad_content_is_rejected(name, status, webhook):
    webhook.status, webhook.response_headers = status, {"Retry-After": "7", "Location": webhook.url}
    webhook.response_headers["X-Influx-Error"] = "unable to parse"
    with pytest.raises(Rejected if status in (400, 413, 422) else Unavailable) as failure:
        deliver_once(make_plugin(name, webhook.port))
    assert str(status) in str(failure.value)
    assert SECRET not in str(failure.value)
    assert getattr(failure.value, "retry_after_s", 7) == 7


@pytest.mark.parametrize("name", HTTP_PLUGINS)
def test_unresponsive_server_times_out(name, webhook):
    webhook.is_hanging = True
    with pytest.raises(Unavailable, match="did not answer"):
        deliver_once(make_plugin(name, webhook.port, timeout_s=0.1))


@pytest.mark.parametrize("name", [*HTTP_PLUGINS, "apprise"])
def test_untrusted_certificate_is_unavailable(name, https_server):
    with pytest.raises(
        Unavailable, match="certificate" if name in HTTP_PLUGINS else "did not accept"
    ):
        deliver_once(make_plugin(name, https_server.port, "s"))
    assert not https_server.requests


@pytest.mark.parametrize("name", HTTP_PLUGINS)
def test_ca_file_makes_certificate_trusted(name, https_server, certificate):
    deliver_once(make_plugin(name, https_server.port, "s", ca_file=certificate))
    assert len(https_server.requests) == 1
    with pytest.raises(ValueError, match="cannot use"):
        make_plugin(name, https_server.port, "s", ca_file=certificate.with_suffix(".absent"))


def test_mqtt_verifies_broker_certificate(start_mosquitto, certificate):
    broker = start_mosquitto(
        f"certfile {certificate}", f"keyfile {certificate.with_suffix('.key')}"
    )
    with pytest.raises(Unavailable):
        deliver_once(make_plugin("mqtt", broker.port, "s"))
    deliver_once(make_plugin("mqtt", broker.port, "s", ca_file=certificate))
