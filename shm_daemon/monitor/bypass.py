"""Channels that an operator has taken out of the monitoring for a stated time."""

import math
from collections.abc import Iterator, Mapping

from msgspec import Struct

from shm_daemon.common.channel_names import summarize_names
from shm_daemon.errors import InputError
from shm_daemon.records.inputs import BypassChannel
from shm_daemon.settings import format_suggestion

MAX_BYPASS_S = 7 * 86400
"""A channel that is out for longer belongs in the config, with `role: ignore`."""


class Bypass(Struct, frozen=True):
    end_s: float
    """By the daemon's clock."""
    by: str


class BypassTable(Struct):
    """Each method that raises `InputError` does so before it changes anything."""

    by_channel: dict[str, Bypass] = {}

    def add_bypass(self, command: BypassChannel, is_vibration: Mapping[str, bool]) -> str:
        """Start or renew a bypass; return its channel. `is_vibration` has the rig's channels."""
        if not 0 < command.duration_s <= MAX_BYPASS_S:
            raise InputError(
                f"a bypass lasts from above 0 to {MAX_BYPASS_S // 60} minutes, not "
                f"{command.duration_s / 60:g}; for longer, give the channel `role: ignore`"
            )
        if not (name := _find_channel(command.channel, is_vibration)):
            advice = format_suggestion(command.channel, is_vibration)
            advice = advice if is_vibration else "no data has arrived yet"
            raise InputError(f"there is no channel {command.channel!r}; {advice}")
        if not is_vibration[name]:
            raise InputError(f"{name} is no vibration channel, so it cannot be bypassed")
        if not any(is_vibration[n] for n in is_vibration.keys() - {name, *self.by_channel}):
            raise InputError(f"without {name}, no channel would watch the rotor")
        self.by_channel[name] = Bypass(command.time_s + command.duration_s, command.by)
        return name

    def cancel_bypass(self, typed_name: str) -> str:
        """End a bypass; return its channel."""
        if not (name := _find_channel(typed_name, self.by_channel)):
            bypassed = summarize_names(list(self.by_channel)) if self.by_channel else "none"
            raise InputError(f"{typed_name!r} is not bypassed; bypassed: {bypassed}")
        del self.by_channel[name]
        return name

    def pop_expired_channels(self, time_s: float) -> list[str]:
        """End the bypasses that have expired at `time_s`; return their channels."""
        expired = [name for name, bypass in self.by_channel.items() if bypass.end_s <= time_s]
        for name in expired:
            del self.by_channel[name]
        return expired

    def describe_bypasses(self, now_s: float) -> Iterator[str]:
        """Yield a notice for each bypass. `now_s` is 0 until the first tick."""
        for name, bypass in self.by_channel.items():
            minutes = max(math.ceil((bypass.end_s - now_s) / 60 - 0.1), 1)
            remaining = f" for {minutes} more min" if now_s else ""
            yield f"{name} is bypassed{remaining}, by {bypass.by}: it raises no alarm"


def _find_channel(typed_name: str, channels: Mapping[str, object]) -> str | None:
    """Return the channel that `typed_name` names, exactly or else in another letter case."""
    if typed_name in channels:
        return typed_name
    matches = [name for name in channels if name.casefold() == typed_name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None
