"""A second process that fills an empty Numba cache, since one process compiles on only one core."""

import os
import subprocess
import sys
from contextlib import suppress


class CompileHelper:
    """Only the command line enables it: a library should not start processes unasked."""

    def __init__(self) -> None:
        self._module: str | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def enable(self, module: str) -> None:
        """Run `module` at the first cache miss, if there is a second core."""
        self._module = module if (os.process_cpu_count() or 1) > 1 else None

    def start_if_enabled(self) -> None:
        """Start the process, at most once. It may outlive a short command, to finish the cache."""
        module, self._module = self._module, None
        if module:
            no_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with suppress(OSError):  # the kernels are then compiled here
                self._process = subprocess.Popen([sys.executable, "-P", "-m", module], **no_streams)  # type: ignore[call-overload]

    def wait_for_exit(self) -> None:
        if self._process:
            self._process.wait()


compile_helper = CompileHelper()
