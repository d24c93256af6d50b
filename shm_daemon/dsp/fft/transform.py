"""A single-precision, in-place, mixed-radix FFT that leaves its bins in permuted order.

Welch's method only sums |Z|² bin by bin, so the bins are sorted once, after the sum. The N samples
are read as M = N/8 rows of eight. The eight columns go through an M-point FFT in parallel, one per
SIMD lane, by decimation in frequency. An eight-point DFT along each row then combines them, for
eight rows (a tile) at a time:

    Z[k + M·j] = Σ_l exp(-2πi·l·j/8) · exp(-2πi·l·k/N) · Column_l[k]

`compute_fft` is the only transform. `make_plan` and `make_workspace` create its arguments.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shm_daemon.common.jit import jit_inline, jit_internal
from shm_daemon.dsp.fft.simd import (
    FLOAT32_BYTES,
    LANES,
    get_addresses,
    load,
    store,
    transpose_tile,
)
from shm_daemon.records.arrays import Array

MIN_FFT_LENGTH = LANES

_RADICES = (4, 2, 3, 5)
_TILE_LENGTH = LANES * LANES
_MAX_BLOCK_LENGTH = 2048
"""16 kB, and as much of twiddle factors."""
_TILE_ROW_BYTES = LANES * FLOAT32_BYTES
_CACHE_LINE_BYTES = 64
_WORKSPACE_PADDING = _TILE_LENGTH + _CACHE_LINE_BYTES // FLOAT32_BYTES
"""Elements after the samples, for a partial last tile and for the generic butterfly's inputs."""
_EIGHTH_ROOT = (1 - 1j) * 0.5**0.5
"""exp(-2πi/8)"""


class FftPlan(NamedTuple):
    """The precomputed tables for an FFT of length N = 8·M."""

    radices: Array
    """[stage]: the factors of M."""
    roots: Array
    """[M], complex64: exp(-2πi·m/M)."""
    twiddles: Array
    """exp(-2πi·l·k/N) for each row k and lane l, in the layout of a workspace."""
    bin_indices: Array
    """[N]: the index in the workspace of each bin of the result."""
    output_length: int
    """N rounded up to complete tiles. All `bin_indices` are below it."""
    block_length: int
    """The span of the first stage that fits the L1 cache, if it is whole tiles; otherwise N."""


@lru_cache(maxsize=16)
def make_plan(length: int) -> FftPlan:
    """Plan an FFT of `length` points: a multiple of 8 with no prime factor above 5."""
    row_count = remainder = length // LANES
    radices = []
    for radix in _RADICES:
        while remainder % radix == 0:
            radices.append(radix)
            remainder //= radix
    row_bins = np.arange(row_count).reshape(radices[::-1]).T.ravel()  # digit reversal
    twiddles = np.exp(-2j * np.pi * np.outer(row_bins, np.arange(LANES)).ravel() / length)
    split_twiddles = make_workspace(length)
    split_twiddles[:, :length] = twiddles.real, twiddles.imag
    tile, lane = np.divmod(np.argsort(row_bins), LANES)
    bin_indices = np.add.outer(np.arange(0, _TILE_LENGTH, LANES), _TILE_LENGTH * tile + lane)
    spans = length // np.cumprod([1, *radices])
    block_lengths = spans[(spans <= _MAX_BLOCK_LENGTH) & (spans % _TILE_LENGTH == 0)]
    return FftPlan(
        radices=np.array(radices, np.intp),
        roots=np.exp(-2j * np.pi * np.arange(row_count) / row_count).astype(np.complex64),
        twiddles=split_twiddles,
        bin_indices=bin_indices.ravel().astype(np.uint32),
        output_length=length + -length % _TILE_LENGTH,
        block_length=int(max(block_lengths, default=length)),
    )


def make_workspace(length: int) -> Array:
    """Allocate zeros for an FFT of `length` points: float32, [2, length + padding], cache-aligned.

    Row 0 holds the real parts and row 1 the imaginary parts.
    """
    width = length + _WORKSPACE_PADDING
    buffer = np.zeros(2 * width + _CACHE_LINE_BYTES // FLOAT32_BYTES, np.float32)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // FLOAT32_BYTES
    return buffer[start : start + 2 * width].reshape(2, width)


@jit_internal
def compute_fft(workspace: Array, plan: FftPlan) -> None:
    """Replace the samples in `workspace` by their DFT, with bin k at `plan.bin_indices[k]`.

    Only kernels can call this function.
    """
    z, twiddles, roots = get_addresses(workspace), get_addresses(plan.twiddles), plan.roots
    length, block_length = len(plan.bin_indices), plan.block_length
    # Depth first, so that a block stays in the L1 cache from its first stage to its last.
    for first in range(0, length, block_length):
        span = length
        for radix in plan.radices:
            if first % span == 0 and span != 2 * LANES:
                _run_stage(z, roots, length, radix, span, first, first + max(span, block_length))
            span //= radix
        if len(plan.radices) and plan.radices[-1] == 2:  # that stage shares this pass
            for n in range(first, first + block_length, 2 * LANES):
                a, b = load(z, n), load(z, n + LANES)
                store(z, n, (a + b) * load(twiddles, n))
                store(z, n + LANES, (a - b) * load(twiddles, n + LANES))
        else:
            for n in range(first, first + block_length, LANES):
                store(z, n, load(z, n) * load(twiddles, n))
        for start in range(first, first + block_length, _TILE_LENGTH):
            for part_address in z:
                tile = part_address + start * FLOAT32_BYTES
                transpose_tile(workspace.dtype, tile, _TILE_ROW_BYTES, tile, _TILE_ROW_BYTES)
            _transform_tile(z, start)


@jit_inline
def _run_stage(
    z: tuple[np.intp, np.intp],
    roots: Array,
    length: int,
    radix: int,
    span: int,
    first: int,
    stop: int,
) -> None:
    """Run a stage of the column FFTs: split each `span` from `first` to `stop` into `radix`."""
    stride, root_stride = span // radix, length // span
    if radix == 4:
        for start in range(first, stop, span):
            root = np.uintp(0)
            for n in range(start, start + stride, LANES):
                a, b = load(z, n), load(z, n + stride)
                c, d = load(z, n + 2 * stride), load(z, n + 3 * stride)
                a, b, c, d = _compute_dft4(a, b, c, d)
                store(z, n, a)
                store(z, n + stride, b * roots[root])
                store(z, n + 2 * stride, c * roots[root + root])
                store(z, n + 3 * stride, d * roots[root + root + root])
                root += np.uintp(root_stride)
    else:  # a generic butterfly by Horner's rule, for lengths that are not powers of two
        radix_root = len(roots) // radix
        for start in range(first, stop, span):
            for row in range(stride // LANES):
                n = start + row * LANES
                for term in range(radix):
                    store(z, length + term * LANES, load(z, n + term * stride))
                for k in range(radix):
                    total = load(z, length + (radix - 1) * LANES)
                    for term in range(radix - 2, -1, -1):
                        total = total * roots[k * radix_root] + load(z, length + term * LANES)
                    store(z, n + k * stride, total * roots[k * row * root_stride])


@jit_inline
def _transform_tile(z: tuple[np.intp, np.intp], n: int) -> None:
    """Compute the row DFTs of the tile at `n`, which is transposed to one row in each lane."""
    a, b, c, d = _compute_dft4(load(z, n), load(z, n + 16), load(z, n + 32), load(z, n + 48))
    e, f, g, h = _compute_dft4(load(z, n + 8), load(z, n + 24), load(z, n + 40), load(z, n + 56))
    _store_dft2(z, n, a, e)
    _store_dft2(z, n + 8, b, f * _EIGHTH_ROOT)
    _store_dft2(z, n + 16, c, g * -1j)
    _store_dft2(z, n + 24, d, h * _EIGHTH_ROOT * -1j)


@jit_inline
def _compute_dft4(a: complex, b: complex, c: complex, d: complex) -> tuple[complex, ...]:
    """Return the four-point DFT (the radix-4 butterfly) of four complex vectors."""
    even_sum, odd_sum, even_difference, odd_difference = a + c, b + d, a - c, (b - d) * -1j
    return (
        even_sum + odd_sum,
        even_difference + odd_difference,
        even_sum - odd_sum,
        even_difference - odd_difference,
    )


@jit_inline
def _store_dft2(addresses: tuple[np.intp, np.intp], index: int, a: complex, b: complex) -> None:
    """Store the two-point DFT of the vectors `a` and `b` at `index` and half a tile after it."""
    store(addresses, index, a + b)
    store(addresses, index + _TILE_LENGTH // 2, a - b)
