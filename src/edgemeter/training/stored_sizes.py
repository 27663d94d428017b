"""A kernel's size as a journal stores it: fields of which a kernel has only one share a column."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple

from edgemeter.lowering.rows import KernelKey, Row, Size
from edgemeter.predictor.features import Features

# Each is a feature. No term of a build reads the batch or the frames, so those are left out.
_COLUMNS = """
rows columns depth groups taps span stride dilation width valid edge
reads writes item_bytes weight_bytes operands reuses_input clamp curve residual
"""
STORED_FIELDS = tuple(_COLUMNS.split())
# The field that each shared column holds: as a rule, and then by the op's family.
_USUAL = {"span": "window_span", "stride": "window_stride", "dilation": "window_dilation", "edge": "padded"}
_BY_FAMILY = {
    "matmul": {"stride": "transposed"},
    "recurrent": {"span": "hidden"},
    "rows": {"stride": "axis_step"},
    "reduce": {"span": "reduced"},
    "resize": {"span": "repeats", "stride": "zoom", "edge": "uneven"},
    "transpose": {"span": "inner_length", "stride": "moved_blocks", "dilation": "scattered"},
    "copy": {"span": "inner_length", "edge": "rescaled"},
    "reorder": {"dilation": "scattered"},
}
_ONE_MORE = ("transposed", "repeats", "scattered")  # their columns hold 1 for no and 2 for yes


def to_stored(kernels: Sequence[Row]) -> list[Row]:
    keys, sizes, times = zip(*kernels, strict=True)
    columns = Features(np.array(sizes, np.float64), []).matrix(STORED_FIELDS).T.tolist()
    short = (tuple(int(value) if value.is_integer() else value for value in row) for row in columns)
    return list(zip(keys, short, times, strict=True))


def from_stored(key: KernelKey, stored: tuple[float, ...], version: int) -> tuple[float, ...]:
    """Raises ValueError for another count of columns."""
    fields = _USUAL | _BY_FAMILY.get(key.op.family, {})
    values = dict(zip(STORED_FIELDS, stored, strict=True))
    for column, field in fields.items():
        values[field] = values.pop(column) - (field in _ONE_MORE)
    size = Size(**values)
    if version == 1 and key.variant == "rescaled":  # it does not say how much of a concatenation is
        size.rescaled = size.rescaled or 1
    return astuple(size)
