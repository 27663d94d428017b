"""The QuantizedGraph: large constants become placeholders, and their values are stored beside the graph as codes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from edgemeter.formats.tensorflow.messages import RAW, SIMPLE, TABLE, message_type
from edgemeter.graph.model import DamagedModel, checked_shape, reading_op
from edgemeter.prepare.checking import Array
from edgemeter.prepare.tf.edges import become_constant, become_placeholder, copied, nodes_by_name, tensorflow

MIN_ELEMENTS = 4096

_MAX_ERROR = 0.05  # root mean square, as a share of the standard deviation
_TABLE_SIZES = (4, 8, 16, 32, 64, 128, 256)
_ROUNDS = 30


def take_items(graph_def: Any, skipped: Callable[[str], bool]) -> list[Any]:
    """Alters `graph_def`. A constant with a control input lies in a loop or a branch, where nothing can be fed."""
    tf, items = tensorflow(), []
    for node in graph_def.node:
        if node.op == "Const" and not node.input and node.attr["dtype"].type in (tf.float32, tf.int32):
            tensor = node.attr["value"].tensor
            if np.prod([dim.size for dim in tensor.tensor_shape.dim]) >= MIN_ELEMENTS and not skipped(node.name):
                values = tf.make_ndarray(tensor)
                items.append(
                    message_type("QuantizedItem")(
                        name=node.name, dtype=tensor.dtype, shape=values.shape, **_codes(values.ravel())
                    )
                )
                become_placeholder(node, items[-1].dtype, values.shape)
    return items


def summary(items: Sequence[Any]) -> str:
    kinds = [item.vtype for item in items]
    counts = f"{kinds.count(TABLE)} by a table, {kinds.count(SIMPLE)} by even steps, {kinds.count(RAW)} raw"
    return f"constants of {MIN_ELEMENTS:,} elements or more: {counts if items else 'none'}"


def _codes(values: Array) -> dict[str, Any]:
    """Integers are indices and shapes, so they are kept exactly. So is a float that is zero."""
    whole = values.dtype.kind == "i"
    distinct, index = np.unique(values, return_inverse=True)
    if len(distinct) <= _TABLE_SIZES[-1] and not np.isnan(distinct).any():
        return {"vtype": TABLE, "int_table" if whole else "float_table": distinct.tolist(), "index": index.tolist()}
    raw = {"vtype": RAW, "int_raw" if whole else "float_raw": values.tolist()}
    if whole or not np.isfinite(values).all():
        return raw
    wide = values.astype(np.float64)
    step = np.float32((wide.max() - wide.min()) / 254)
    base = np.float32(wide.min() - step)
    steps = np.where(wide == 0, 0, np.clip(np.rint((wide - base) / step), 1, 255)).astype(np.uint32)
    simple_error = _error(wide, np.where(steps == 0, 0, steps * step + base))
    limit = _MAX_ERROR * wide.std()
    ordered = np.sort(wide[wide != 0])
    for size in _TABLE_SIZES:
        table = np.unique(np.append(_centres(ordered, size - 1), 0).astype(np.float32))
        index = np.searchsorted((table[1:] + table[:-1].astype(np.float64)) / 2, wide)
        if _error(wide, table[index]) <= min(limit, simple_error):
            return {"vtype": TABLE, "float_table": table.tolist(), "index": index.tolist()}
    if simple_error <= limit:
        return {"vtype": SIMPLE, "base": float(base), "step": float(step), "index": steps.tolist()}
    return raw


def _error(values: Array, decoded: Array) -> float:
    return float(np.sqrt(np.mean((values - decoded) ** 2)))


def _centres(ordered: Array, count: int) -> Array:
    """k-means on a line, where each cluster is a run of the sorted values. It starts from the ideal density."""
    counts, bounds = np.histogram(ordered, 512)
    mass = np.append(0, np.cumsum(np.cbrt(counts)))
    centres = np.interp((np.arange(count) + 0.5) / count * mass[-1], mass, bounds)
    sums = np.append(0, np.cumsum(ordered))
    for _ in range(_ROUNDS):
        cuts = np.concatenate(([0], np.searchsorted(ordered, (centres[1:] + centres[:-1]) / 2), [len(ordered)]))
        sizes = np.diff(cuts)
        centres = np.where(sizes > 0, np.diff(sums[cuts]) / np.maximum(sizes, 1), centres)
    return np.asarray(centres)


def decode(item: Any) -> Array:
    """Raises ValueError for an item that does not add up."""
    dtype = tensorflow().as_dtype(item.dtype).as_numpy_dtype
    index = np.array(item.index, np.int64)
    if item.vtype == RAW:
        values = np.array(item.int_raw or item.float_raw, np.float64) + item.base
    elif item.vtype == SIMPLE:
        values = np.where(index == 0, 0, index * item.step + item.base)
    elif item.vtype == TABLE and index.max(initial=0) < len(table := item.int_table or item.float_table):
        values = np.array(table)[index]
    else:
        raise DamagedModel(f"item {item.name} has codes that its table lacks")
    return np.asarray(values, dtype).reshape(checked_shape(item.shape))


def with_constants(graph_def: Any, items: Sequence[Any]) -> Any:
    """A copy with each item back in its place, or `graph_def` itself if there are none."""
    if not items:
        return graph_def
    copy = copied(graph_def)
    nodes = nodes_by_name(copy)
    for item in items:
        if item.name not in nodes:
            raise DamagedModel(f"item {item.name} has no node")
        with reading_op("quantized tensor", item.name):
            values = decode(item)
        become_constant(nodes[item.name], values)
    return copy
