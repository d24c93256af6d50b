"""Compares a running config with a new one."""

from collections.abc import Mapping

from pydantic import BaseModel

from shm_daemon.config.model import Config
from shm_daemon.errors import InputError
from shm_daemon.service.dispatch.group import select_hooks


def find_changed_rigs(
    running: Config, new: Config, digests: Mapping[str, Mapping[str, str]]
) -> list[str]:
    """Return the rigs whose settings differ in `new`, or whose files differ from `digests`.

    Raises `InputError` if such a file is invalid, or if only a new process can apply `new`.
    """
    from shm_daemon.analyzers.artifacts import load_artifacts  # imports Numba

    differences = {
        "state_dir": new.state_dir != running.state_dir,
        "web": new.web != running.web,
        "the list of rigs": new.rigs.keys() != running.rigs.keys(),
    }
    if keys := [key for key, differs in differences.items() if differs]:
        raise InputError(f"a change of {' and '.join(keys)} needs a restart of the daemon")
    return [
        name
        for name, rig in new.rigs.items()
        if load_artifacts(rig).digests != digests[name]
        or _select_settings(new, name) != _select_settings(running, name)
    ]


def _select_settings(config: Config, rig: str) -> object:
    hooks = select_hooks(config.hooks, rig)
    return _extract_fields([config.rigs[rig], config.mqtt, config.storage, config.sinks, hooks])


def _extract_fields(value: object) -> object:
    """Return `value` with each model as its fields, without private state such as connections."""
    if isinstance(value, BaseModel):
        return {name: _extract_fields(getattr(value, name)) for name in type(value).model_fields}
    return list(map(_extract_fields, value)) if isinstance(value, list) else value
