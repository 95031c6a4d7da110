"""Sort many short rows at once.

A sorting network makes the same comparisons whatever the data, so each vector instruction can
serve several rows. For short rows that beats sorting them one after another.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_moments.summaries.loops import compiled_in_order

LANES = 8
LONGEST_FOR_NETWORK = 480  # beyond this the lanes outgrow the first-level cache


def sorted_rows(batch: np.ndarray) -> np.ndarray:
    """Sort each row. One with a missing value becomes all NaN, since its ranks are unknown."""
    if len(batch) >= LANES and 1 < batch.shape[1] <= LONGEST_FOR_NETWORK:
        return _sort_in_lanes(batch, _network(batch.shape[1]))
    ordered = np.sort(batch, axis=1)
    ordered[np.isnan(ordered[:, -1])] = np.nan
    return ordered


@functools.cache
def _network(n: int) -> np.ndarray:
    """List the pairs of positions that Batcher's merge exchange compares, in order."""
    stages = []
    strides = 2 ** np.arange((n - 1).bit_length())[::-1]
    for p in strides:
        for gap, bit in [(p, 0), *((q - p, p) for q in strides[strides > p])]:
            low = np.flatnonzero(np.arange(n - gap) & p == bit)
            stages.append(np.column_stack([low, low + gap]))
    return np.concatenate(stages).astype(np.uint16)


@intrinsic
def _order_rows(_: Any, lanes: Any, low: Any, high: Any) -> Any:
    """Put the elementwise minimum of two rows of `lanes` in `low`, and the maximum in `high`.

    Numba does not vectorise so short a loop by itself, because the two rows might overlap.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        rows = builder.bitcast(data, ir.VectorType(ir.DoubleType(), LANES).as_pointer())
        first, second = (builder.gep(rows, [index]) for index in arguments[1:])
        a, b = builder.load(first, align=8), builder.load(second, align=8)
        for name, row in [("minnum", first), ("maxnum", second)]:
            extreme = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(a.type, [a.type] * 2), f"llvm.{name}.v{LANES}f64"
            )
            # NaN may be ignored here: the caller overwrites every lane that held one.
            builder.store(builder.call(extreme, [a, b], fastmath=["nnan", "nsz"]), row, align=8)

    return numba.void(lanes, numba.intp, numba.intp), generate


@compiled_in_order
def _sort_in_lanes(batch: np.ndarray, network: np.ndarray) -> np.ndarray:
    n_rows, n = batch.shape
    out = np.empty((n_rows, n))
    lanes = np.empty((n, LANES))
    for start in range(0, n_rows, LANES):
        first = min(start, n_rows - LANES)  # the last block overlaps the one before
        block, result = batch[first : first + LANES], out[first : first + LANES]
        for t in range(n):
            for lane in range(LANES):
                lanes[t, lane] = block[lane, t]
        for pair in range(len(network)):
            _order_rows(lanes, network[pair, 0], network[pair, 1])
        for t in range(n):
            for lane in range(LANES):
                result[lane, t] = lanes[t, lane]
        for lane in range(LANES):
            n_missing = 0
            for t in range(n):
                n_missing += np.isnan(block[lane, t])
            if n_missing:
                for t in range(n):
                    result[lane, t] = np.nan
    return out
