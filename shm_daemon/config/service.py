"""The `web` and `storage` sections of the config."""

from ipaddress import ip_address
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, model_validator

from shm_daemon.settings import Settings


def is_loopback(host: str) -> bool:
    """Return whether `host`, a name or an IP address, is reachable from this machine only."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class WebSettings(Settings):
    """The live page, the commands' API, `/healthz` and `/metrics`."""

    listen: str = "127.0.0.1:8750"
    """`host:port`. Any host but loopback needs a `token`."""
    token: SecretStr | None = Field(None, min_length=12)
    """Required of every request for data, as a bearer token. The live page prompts for it."""

    @model_validator(mode="after")
    def _check_listen_address(self) -> Self:
        address = urlsplit(f"//{self.listen}")
        if not address.hostname or address.port is None:
            raise ValueError(f"listen is {self.listen!r}, but must be like 127.0.0.1:8750")
        if not is_loopback(address.hostname) and self.token is None:
            raise ValueError(f"other machines can reach {self.listen}, so a token is needed")
        return self

    @property
    def host(self) -> str:
        return str(urlsplit(f"//{self.listen}").hostname)

    @property
    def port(self) -> int:
        return urlsplit(f"//{self.listen}").port or 0

    def format_url(self, port: int | None = None) -> str:
        """Return the server's URL for a local client. `port` overrides that of `listen`."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port or self.port}"


class StorageSettings(Settings):
    """Each rig's disk budgets, and the duration of the capture around an alarm."""

    raw_log_mb: float = Field(4000, ge=10)
    """The raw signal: any backlog, the most recent messages, and excerpts of the older ones."""
    store_mb: float = Field(4000, ge=1)
    """The results. As it fills, old ones are thinned, except extremes and those around alarms."""
    captures_mb: float = Field(4000, ge=1)
    """The captures. When it is full, the oldest are deleted, sensor and test alarms' first."""
    capture_before_s: float = Field(20, ge=0, le=600)
    """How much signal a capture holds from before its alarm."""
    capture_after_s: float = Field(5, ge=0, le=600)
    """How much signal a capture holds from after its alarm."""
