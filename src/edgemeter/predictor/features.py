"""The numbers that cost models read, for many kernels at once.

Predictor files name the features that they use, so a name's meaning never changes: add a new one instead.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from edgemeter.lowering.rows import BLAS_ROWS, FLASH_TILE_ROWS, SIZE_FIELDS

Array = NDArray[np.float64]

_MB = float(1 << 20)
_WHOLES = ("footprint", "model_traffic")
_GROW_WITH_BATCH = ("rows", "reads", "writes")
_PLACES = {name: place for place, name in enumerate(SIZE_FIELDS)}


def bytes_of(sizes: Array) -> tuple[Array, Array]:
    """Each kernel's weights, and the tensors that it reads and writes."""
    weights, reads, writes, item = (
        sizes[:, _PLACES[name]] for name in ("weight_bytes", "reads", "writes", "item_bytes")
    )
    return weights, (reads + writes) * item


class Features(dict[str, Array]):
    """Columns by name, each worked out on first use.

    `wholes` has `bytes_of`, summed over each kernel's model. It is empty where nothing reads those.
    """

    def __init__(self, sizes: Array, wholes: Sequence[Array]) -> None:
        super().__init__(zip(_WHOLES, wholes, strict=False))
        self._fields = np.ascontiguousarray(sizes.T)

    def __missing__(self, name: str) -> Array:
        self[name] = column = self._fields[_PLACES[name]] if name in _PLACES else _DERIVED[name](self)
        return column

    @cached_property
    def of_one_sample(self) -> "Features":
        """The same kernels at a batch of one."""
        sizes = [self[name] / self["batch"] if name in _GROW_WITH_BATCH else self[name] for name in SIZE_FIELDS]
        return Features(np.transpose(sizes), [self[name] for name in _WHOLES if name in self])

    def of_one_row(self, places: NDArray[np.intp]) -> "Features":
        """Those kernels, with one row each."""
        sizes = {name: self[name][places] for name in SIZE_FIELDS}
        sizes |= {name: sizes[name] / sizes["rows"] for name in _GROW_WITH_BATCH}
        sizes["batch"] = np.ones(len(places))
        return Features(np.transpose(list(sizes.values())), [self[name][places] for name in _WHOLES if name in self])

    def matrix(self, names: Sequence[str]) -> Array:
        """One row for each name."""
        return np.array([self[name] for name in names])


def _up(values: Array, tile: int) -> Array:
    return np.ceil(values / tile) * tile


def _ramp(size: Array, low_mb: float, high_mb: float) -> Array:
    """From 0 to 1 as `size` outgrows a cache. The fit finds out which of these steps a device has."""
    return np.interp(size, (low_mb * _MB, high_mb * _MB), (0, 1))


def _line_padding(f: Features, tile: int) -> Array:
    """How much larger an image gets when its lines are whole tiles. A matrix's rows are one line."""
    line = np.where(f["width"] > 1, f["width"], f["rows"])
    return _up(line, tile) / line


def _alignment(values: Array) -> Array:
    whole = values.astype(np.int64)
    return (whole & -whole).astype(np.float64)


_DERIVED: dict[str, Callable[[Features], Array]] = {
    # Each of these four joins fields of which a kernel has only one, so that trees and journals need few columns.
    "span": lambda f: f["window_span"] * f["hidden"] * f["reduced"] * f["inner_length"] * (1 + f["repeats"]),
    "stride": lambda f: f["window_stride"] * f["axis_step"] * f["zoom"] * f["moved_blocks"] * (1 + f["transposed"]),
    "dilation": lambda f: f["window_dilation"] + f["scattered"],
    "edge": lambda f: f["padded"] + f["uneven"] + f["rescaled"],
    "calls": lambda f: np.ones_like(f["rows"]),
    "runs": lambda f: f["rows"] * f["groups"],
    "window_reads": lambda f: f["runs"] * f["taps"] * f["depth"],
    "matrix_elements": lambda f: f["groups"] * f["taps"] * f["depth"] * f["columns"],
    "macs": lambda f: f["window_reads"] * f["columns"],
    # Micro-kernels work on whole tiles of columns, depth and rows.
    "macs_n8": lambda f: f["window_reads"] * _up(f["columns"], 8),
    "macs_n16": lambda f: f["window_reads"] * _up(f["columns"], 16),
    "macs_n32": lambda f: f["window_reads"] * _up(f["columns"], 32),
    "macs_n8_k8": lambda f: f["macs_n8"] * _up(f["depth"], 8) / f["depth"],
    "macs_n16_k4": lambda f: f["macs_n16"] * _up(f["depth"], 4) / f["depth"],
    "macs_n32_k32": lambda f: f["macs_n32"] * _up(f["depth"], 32) / f["depth"],
    "macs_n16_m5": lambda f: f["macs_n16"] * _up(f["rows"], 5) / f["rows"],
    "macs_n16_m6": lambda f: f["macs_n16"] * _up(f["rows"], 6) / f["rows"],
    "macs_n4": lambda f: f["window_reads"] * _up(f["columns"], 4),
    "macs_n4_k4": lambda f: f["macs_n4"] * _up(f["depth"], 4) / f["depth"],
    "macs_n8_k4": lambda f: f["macs_n8"] * _up(f["depth"], 4) / f["depth"],
    "macs_n8_m8": lambda f: f["macs_n8"] * _up(f["rows"], 8) / f["rows"],
    "macs_n16_m16": lambda f: f["macs_n16"] * _up(f["rows"], 16) / f["rows"],
    "macs_n8_w8": lambda f: f["macs_n8_k4"] * _line_padding(f, 8),
    "macs_n8_w16": lambda f: f["macs_n8_k4"] * _line_padding(f, 16),
    # Some take the channels past the last whole vector one at a time.
    "macs_past_n8": lambda f: f["window_reads"] * (f["columns"] % 8),
    "macs_past_n16": lambda f: f["window_reads"] * (f["columns"] % 16),
    "macs_few_rows": lambda f: f["macs"] * np.interp(f["rows"], (64, 196), (1, 0)),
    "macs_grouped": lambda f: f["macs"] * (f["groups"] > 1),
    "macs_past_3x3": lambda f: f["macs"] * (f["taps"] > 9),
    "macs_strided": lambda f: f["macs"] * (f["stride"] > 1),
    # Winograd's method saves most of the arithmetic of a plain 3x3 convolution, and transforms its tensors and weights.
    "winograd": lambda f: (
        1.0 * (f["taps"] == 9) * (f["span"] == 3) * (f["stride"] * f["dilation"] == 1) * (f["depth"] > 8)
    ),
    "macs_direct": lambda f: f["macs"] * (1 - f["winograd"]),
    "macs_winograd": lambda f: f["macs"] * f["winograd"] * _line_padding(f, 4) ** 2,
    "winograd_elements": lambda f: f["elements"] * f["winograd"],
    "winograd_weights": lambda f: f["matrix_elements"] * f["winograd"],
    # An accelerator's arithmetic takes time only where it outlasts the fetching of the weights, or its tensors spill.
    "macs_past_fetch": lambda f: f["matrix_elements"] * np.maximum(f["rows"] - 256, 0),
    "weight_elements": lambda f: f["weight_bytes"] / np.maximum(f["item_bytes"], 1),
    "macs_by_frames": lambda f: f["macs"] * (f["width"] > 1) * (f["rows"] > 3 * f["width"] ** 2),
    "macs_in_3d": lambda f: f["macs"] * (f["frames"] > 1),
    "macs_spilled": lambda f: f["macs"] * _ramp(f["traffic"], 4, 32),
    "is_batched": lambda f: np.where(f["rows"] >= BLAS_ROWS, 1.0, 0.0),
    "macs_one_row": lambda f: f["macs"] * (f["rows"] == 1),
    "macs_past_one_row": lambda f: f["macs"] - f["matrix_elements"],
    "cache_elements": lambda f: f["matrix_elements"] * (f["weight_bytes"] == 0),  # attention's second operand
    "macs_unbatched": lambda f: f["macs"] * (f["rows"] > 1) * (1 - f["is_batched"]),
    "macs_batched": lambda f: f["macs"] * f["is_batched"],
    "macs_by_query": lambda f: f["macs"] * (f["rows"] < FLASH_TILE_ROWS),
    "macs_in_query_tiles": lambda f: f["macs"] - f["macs_by_query"],
    "weights_unbatched": lambda f: f["matrix_elements"] * (1 - f["is_batched"]),
    "weights_batched": lambda f: f["matrix_elements"] * f["is_batched"],
    "large_weights_batched": lambda f: f["weights_batched"] * _ramp(4 * f["matrix_elements"], 8, 48),
    "weights_past_96mb": lambda f: f["weight_bytes"] * _ramp(f["footprint"], 8, 96),
    "macs_by_span": lambda f: f["macs"] * np.minimum(f["span"], 11),
    "macs_long_sum": lambda f: f["macs"] * np.interp(f["reduction"], (1024, 8192), (0, 1)),
    "macs_large_traffic": lambda f: f["macs"] * _ramp(f["traffic"], 1, 4),
    "macs_large_matrix": lambda f: f["macs"] * _ramp(4 * f["matrix_elements"], 0.03, 0.5),
    # The band is the lines of input and output that one pass of the window needs at once.
    "macs_large_band": lambda f: f["macs"] * _ramp(4 * f["span"] * f["width"] * (f["depth"] + f["columns"]), 0, 2),
    "macs_inside": lambda f: f["macs_n8"] * f["valid"],
    "macs_at_edge": lambda f: f["macs_n8"] * f["edge"],
    "macs_per_line": lambda f: f["macs_n8"] / f["width"],
    "tiles_n8": lambda f: f["runs"] * _up(f["columns"], 8),
    "tiles_n16": lambda f: f["runs"] * _up(f["columns"], 16),
    "tap_tiles": lambda f: f["tiles_n16"] * f["taps"],
    # Some kernels make a pass over their results for each channel of the input.
    "passes": lambda f: f["tiles_n16"] * f["depth"],
    "large_passes": lambda f: f["passes"] * _ramp(4 * f["writes"], 0.5, 2),
    "taps_visited": lambda f: f["runs"] * f["taps"],
    "lines": lambda f: f["runs"] * f["columns"] / f["width"],
    "large_matrix_elements": lambda f: f["matrix_elements"] * _ramp(4 * f["matrix_elements"], 0.25, 2),
    "large_window_reads": lambda f: f["window_reads"] * _ramp(4 * f["window_reads"], 0.25, 2),
    "wide_writes": lambda f: f["writes"] * np.interp(f["columns"], (128, 1024), (0, 1)),
    "strided_columns": lambda f: f["columns"] * (f["stride"] > 1) * (f["taps"] > 1),
    "elements": lambda f: f["reads"] + f["writes"],
    "unaligned_elements": lambda f: f["elements"] * (f["columns"] % 4 > 0),
    "scattered_writes": lambda f: f["writes"] * (f["dilation"] > 1),
    "scattered_runs": lambda f: f["runs"] * (f["dilation"] > 1),
    "rescaled_writes": lambda f: f["writes"] * f["edge"],
    # Steps of a large power of two bytes all land in the same few sets of a cache.
    "step_alignment": lambda f: np.max([f[f"{name}_alignment"] for name in ("rows", "columns", "span")], axis=0),
    "aliased_writes": lambda f: f["writes"] * np.interp(f["step_alignment"] * f["item_bytes"], (256, 2048), (0, 1)),
    "large_aliased_writes": lambda f: f["aliased_writes"] * _ramp(f["traffic"], 0.5, 3),
    "large_elements": lambda f: f["elements"] * _ramp(f["traffic"], 1, 4),
    # A pool either slides, or has one window as wide as its image.
    "sliding_elements": lambda f: f["elements"] * (f["width"] > 1),
    "sliding_macs": lambda f: f["macs"] * (f["width"] > 1),
    "pooled_reads": lambda f: f["reads"] * (f["width"] == 1),
    "pooled_taps": lambda f: f["taps"] * (f["width"] == 1),
    "clamped": lambda f: f["writes"] * (f["clamp"] > 0),
    "clamped_apart": lambda f: f["writes"] * (f["clamp"] > 1),
    "curved": lambda f: f["writes"] * f["curve"],
    "summed": lambda f: f["writes"] * f["residual"],
    "traffic": lambda f: (f["reads"] + f["writes"]) * f["item_bytes"],
    "traffic_past_1mb": lambda f: f["traffic"] * _ramp(f["traffic"], 0.25, 1),
    "traffic_past_3mb": lambda f: f["traffic"] * _ramp(f["traffic"], 1, 3),
    "traffic_past_32mb": lambda f: f["traffic"] * _ramp(f["traffic"], 4, 32),
    "past_1mb": lambda f: _ramp(f["footprint"], 0.25, 1),
    "weights_past_1mb": lambda f: f["weight_bytes"] * f["past_1mb"],
    "weights_past_16mb": lambda f: f["weight_bytes"] * _ramp(f["footprint"], 4, 16),
    "weights_past_48mb": lambda f: f["weight_bytes"] * _ramp(f["footprint"], 16, 48),
    # With many rows, the next weights arrive while the last are still in use.
    "waited_weights": lambda f: f["weight_bytes"] / (1 + f["rows"] / 32),
    "waited_weights_past_1mb": lambda f: f["waited_weights"] * f["past_1mb"],
    "waited_weights_past_16mb": lambda f: f["waited_weights"] * _ramp(f["footprint"], 4, 16),
    "waited_weights_past_48mb": lambda f: f["waited_weights"] * _ramp(f["footprint"], 16, 48),
    "runs_past_1mb": lambda f: f["runs"] * f["past_1mb"],
    # Between two runs of a kernel, the rest of its model pushes its code and its buffers out of the caches.
    "others": lambda f: f["footprint"] + f["model_traffic"] - f["weight_bytes"] - f["traffic"],
    "cold": lambda f: _ramp(f["others"], 4, 24),
    "colder": lambda f: _ramp(f["others"], 32, 160),
    "cold_traffic": lambda f: f["traffic"] * f["cold"],
    "colder_traffic": lambda f: f["traffic"] * f["colder"],
    "cold_weights": lambda f: f["weight_bytes"] * f["cold"],
    "reduction": lambda f: f["depth"] * f["taps"],
    "rows_alignment": lambda f: _alignment(f["rows"]),
    "columns_alignment": lambda f: _alignment(f["columns"]),
    "depth_alignment": lambda f: _alignment(f["depth"]),
    "span_alignment": lambda f: _alignment(f["span"]),
    "columns_tail": lambda f: _up(f["columns"], 32) - f["columns"],
}


def _by_sample(name: str, f: Features) -> Array:
    return f["batch"] * f.of_one_sample[name]


# These grow faster than the batch. A table of single runs shows nothing of that, so there each sample counts alone.
_SPILLS = """
traffic_past_3mb traffic_past_32mb large_elements macs_large_traffic large_window_reads macs_past_fetch macs_spilled
"""
_DERIVED |= {f"{name}_by_sample": partial(_by_sample, name) for name in _SPILLS.split()}
KNOWN = frozenset((*SIZE_FIELDS, *_WHOLES, *_DERIVED))


def reads_whole_model(names: Sequence[str]) -> bool:
    """Whether any of these features depends on more than its own kernel."""
    try:
        Features(np.ones((1, len(SIZE_FIELDS))), []).matrix(names)
    except KeyError:
        return True
    return False


_TREE_FEATURES = """
rows columns depth groups taps span stride dilation width valid edge operands reuses_input clamp curve residual
weight_bytes traffic macs reduction rows_alignment columns_alignment depth_alignment span_alignment columns_tail
"""
# What the learned correction may look at. Given the size of the whole model, it would learn each network's noise.
TREE_FEATURES = tuple(_TREE_FEATURES.split())
RANGED = ("macs", "traffic", "weight_bytes", "taps")  # what the trained range is stated in
