"""Numba's on-disk cache, shared with a helper process that compiles on another core.

`FunctionCache` is undocumented and has no public equivalent, so pyproject.toml caps Numba.
"""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

from shm_daemon.common.compile_helper import compile_helper

_LOCK_TIMEOUT_S = 30.0
"""Ten times the longest compilation. After it, a process compiles the kernel itself."""


class KernelCache(FunctionCache):
    """Lets one process at a time compile a kernel, and ignores write errors.

    With `cache=True`, a full disk raises OSError from the call that compiled the kernel.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        self._lock_name = f"{function.__module__}.{function.__name__}.lock"
        self._held_lock = ExitStack()
        self.is_load_only = False
        """If so, a miss raises `LookupError`, where it would start a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached kernel; or None, and then hold its lock until `save_overload`."""
        if (kernel := self._load_kernel(sig, target_context)) is not None:
            return kernel
        compile_helper.start_if_enabled()
        if self.is_load_only and compile_helper.is_running:
            raise LookupError(self._lock_name)
        from filelock import FileLock  # only a miss pays for the import

        with suppress(OSError):
            lock = FileLock(Path(self.cache_path, self._lock_name), _LOCK_TIMEOUT_S)
            self._held_lock.enter_context(lock)
        if (kernel := self._load_kernel(sig, target_context)) is not None:
            self._held_lock.close()
        return kernel

    def save_overload(self, sig: Any, data: Any) -> None:
        with self._held_lock, suppress(OSError):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]

    def _load_kernel(self, sig: Any, target_context: Any) -> Any:
        """Load as `FunctionCache` does, but without the compiler's registries, which take 0.3 s."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]
