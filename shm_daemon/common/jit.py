"""Numba decorators with the compiler options of every kernel in the package.

The options `_nrt`, `no_cfunc_wrapper` and `no_cpython_wrapper` and a dispatcher's `_cache` are
undocumented. None has a public equivalent, so pyproject.toml caps Numba at the tested version.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import numba
import numpy as np
from numba.extending import overload

from shm_daemon.common.compile_helper import compile_helper
from shm_daemon.common.kernel_cache import KernelCache

_DEFAULT_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
_NO_ALLOC_OPTIONS = _DEFAULT_OPTIONS | {
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_is_avoiding_compilation = ContextVar("is_avoiding_compilation", default=False)


def jit[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a serial, cached kernel that releases the GIL, so that MQTT is served meanwhile."""
    return _compile_cached(function, _DEFAULT_OPTIONS)


def jit_no_alloc[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile like `jit`, for a kernel that allocates no arrays and whose sums may be reordered.

    The caller passes scratch arrays, so Numba can omit reference counting, which is much of the
    code that it generates. Reordering lets sums use SIMD. NaN and infinity keep their semantics.
    """
    return _compile_cached(function, _NO_ALLOC_OPTIONS)


def jit_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Inline a helper into the kernel that calls it, so that it is not compiled separately."""
    return cast(Callable[P, R], numba.njit(inline="always")(function))


def jit_internal[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a helper that `jit_no_alloc` kernels call without inlining. Python cannot call it."""
    options: dict[str, Any] = _NO_ALLOC_OPTIONS | {"no_cpython_wrapper": True}
    return cast(Callable[P, R], numba.njit(**options)(function))


def jit_interpretable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile like `jit_no_alloc`, but run in Python while that would wait for the compiler.

    That holds within `avoid_compilation`, and while the `compile_helper` has yet to cache it.
    Its helpers must be `jit_interpretable_helper`s, or have a `jit_alternative`.
    """
    dispatcher: Any = jit_no_alloc(function)
    dispatcher._cache.is_load_only = True

    @wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        if dispatcher.overloads:
            return cast(R, dispatcher(*args, **kwargs))
        if not (_is_avoiding_compilation.get() or compile_helper.is_running):
            with suppress(LookupError):
                return cast(R, dispatcher(*args, **kwargs))
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call_kernel


def jit_interpretable_helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function` unchanged, and let kernels inline it."""
    return jit_alternative(function)(function)


def jit_alternative[**P, R](function: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make kernels call the decorated loop in place of `function`, which uses NumPy."""

    def register(alternative: Callable[P, R]) -> Callable[P, R]:
        options: Any = _NO_ALLOC_OPTIONS | {"forceinline": True}
        overload(function, jit_options=options, strict=False)(lambda *_types: alternative)
        return alternative

    return register


@contextmanager
def avoid_compilation() -> Iterator[None]:
    """Make this thread interpret the `jit_interpretable` kernels that are not loaded yet."""
    with _is_avoiding_compilation.set(True):
        yield


def _compile_cached[**P, R](function: Callable[P, R], options: dict[str, Any]) -> Callable[P, R]:
    """Return a lazily compiled `function`, cached on disk if any cache directory is writable."""
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # no writable directory: every process compiles the kernel
        dispatcher._cache = KernelCache(function)
    return cast(Callable[P, R], dispatcher)
