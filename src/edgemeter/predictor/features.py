"""The numbers that cost models read, for many kernels at once.

A feature is a product of factors, as in `macs*past(traffic,1,4,l2)`. A factor is a field of a kernel's Size, a name
in `_DERIVED`, or one of `_FAMILIES` with its arguments. Predictor files store features as this text, so the meaning
of a name never changes: add a new one instead.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemeter.lowering.rows import BLAS_ROWS, FLASH_TILE_ROWS, SIZE_FIELDS
from edgemeter.predictor.machine import USUAL_MACHINE, USUAL_TILE, Machine
from edgemeter.records.quantities import MB

Array = NDArray[np.float64]

_WHOLES = ("footprint", "model_traffic", "largest_tensor")
_GROW_WITH_BATCH = ("rows", "reads", "writes")
_PLACES = {name: place for place, name in enumerate(SIZE_FIELDS)}
# What grows faster than the batch. A table of single runs shows nothing of that, so there each sample counts alone.
_BY_SAMPLE = "by_sample:"
_MAX_FACTORS = 6


def wholes_of(sizes: Array, owners: NDArray[np.intp]) -> list[Array]:
    """For each model, in bytes: its weights, all that its kernels read and write, and the most that one writes.

    `owners` has each kernel's model.
    """
    weights, reads, writes, item = (
        sizes[:, _PLACES[name]] for name in ("weight_bytes", "reads", "writes", "item_bytes")
    )
    footprint = np.bincount(owners, weights).astype(np.float64)
    largest = np.zeros(len(footprint))
    np.maximum.at(largest, owners, writes * item)
    return [footprint, np.bincount(owners, (reads + writes) * item).astype(np.float64), largest]


class Features(dict[str, Array]):
    """Columns by name, each worked out on first use.

    `wholes` has `wholes_of`, for each kernel's model. It is empty where nothing reads those.
    `tiles` has a row for each kernel, or is one Tile for all.
    """

    def __init__(
        self, sizes: Array, wholes: Sequence[Array], machine: Machine = USUAL_MACHINE, tiles: Any = USUAL_TILE
    ) -> None:
        super().__init__(zip(_WHOLES, wholes, strict=False))
        self._fields = np.ascontiguousarray(sizes.T)
        self.machine = machine
        self.tiles = tiles

    def __missing__(self, name: str) -> Array:
        self[name] = column = self._fields[_PLACES[name]] if name in _PLACES else _formula(name)(self)
        return column

    @cached_property
    def of_one_sample(self) -> "Features":
        """The same kernels at a batch of one."""
        sizes = [self[name] / self["batch"] if name in _GROW_WITH_BATCH else self[name] for name in SIZE_FIELDS]
        wholes = [self[name] / (self["batch"] if name == "largest_tensor" else 1) for name in _WHOLES if name in self]
        return Features(np.transpose(sizes), wholes, self.machine, self.tiles)

    def of_one_row(self, places: NDArray[np.intp]) -> tuple[Array, list[Array]]:
        """The sizes and the wholes of those kernels, with one row each."""
        sizes = {name: self[name][places] for name in SIZE_FIELDS}
        sizes |= {name: sizes[name] / sizes["rows"] for name in _GROW_WITH_BATCH}
        sizes["batch"] = np.ones(len(places))
        return np.transpose(list(sizes.values())), [self[name][places] for name in _WHOLES if name in self]

    def matrix(self, names: Sequence[str]) -> Array:
        """One row for each name."""
        return np.array([self[name] for name in names])


def _side(f: Features, side: str) -> Any:
    """A number, or `m`, `n` or `k` for the rows, columns or depth of each kernel's own tile."""
    return int(side) if side.isdigit() else np.asarray(f.tiles)[..., "mnk".index(side)]


def _up(values: Array, tile: Any) -> Array:
    return np.asarray(np.ceil(values / tile) * tile)


def _rounded(name: str, side: str, f: Features) -> Array:
    """Up to whole tiles."""
    return f[name] if side == "1" else _up(f[name], _side(f, side))


def _tiled(m: str, n: str, k: str, f: Features) -> Array:
    """Multiply-adds, with the product's three sizes rounded up to whole tiles."""
    return _rounded("rows", m, f) * f["groups"] * f["taps"] * _rounded("depth", k, f) * _rounded("columns", n, f)


def _leftover(side: str, f: Features) -> Array:
    """The columns past the last whole tile. Some kernels take those one at a time."""
    return np.asarray(f["columns"] % _side(f, side))


def _line_padding(side: str, f: Features) -> Array:
    """How much larger an image gets when its lines are whole tiles. A matrix's rows are one line."""
    line = np.where(f["width"] > 1, f["width"], f["rows"])
    return _up(line, _side(f, side)) / line


def _past(name: str, low: str, high: str, unit: str, f: Features) -> Array:
    """From 0 to 1, as a count of bytes grows from `low` to `high` times a cache's size, or from so many MB."""
    size = MB if unit == "mb" else getattr(f.machine, unit).size_bytes
    return np.interp(f[name], (float(low) * size, float(high) * size), (0, 1))


_NAME, _NUMBER, _SIDE = "([a-z_]+)", r"([0-9]{1,4}(?:\.[0-9]{1,8})?)", "([mnk]|[1-9][0-9]{0,3})"
_FAMILIES: dict[str, Callable[..., Array]] = {
    rf"tiled\({_SIDE},{_SIDE},{_SIDE}\)": _tiled,
    rf"rounded\({_NAME},{_SIDE}\)": _rounded,
    rf"leftover\({_SIDE}\)": _leftover,
    rf"line_padding\({_SIDE}\)": _line_padding,
    rf"past\({_NAME},{_NUMBER},{_NUMBER},(mb|l2|l3)\)": _past,
}


def _when(condition: NDArray[np.bool_]) -> Array:
    return condition.astype(np.float64)


def _alignment(values: Array) -> Array:
    whole = values.astype(np.int64)
    return (whole & -whole).astype(np.float64)


_DERIVED: dict[str, Callable[[Features], Array]] = {
    # Each of these four joins fields of which a kernel has only one, so that trees and journals need few columns.
    "span": lambda f: f["window_span"] * f["hidden"] * f["reduced"] * f["inner_length"] * (1 + f["repeats"]),
    "stride": lambda f: f["window_stride"] * f["axis_step"] * f["zoom"] * f["moved_blocks"] * (1 + f["transposed"]),
    "dilation": lambda f: f["window_dilation"] + f["scattered"],
    "edge": lambda f: f["padded"] + f["uneven"] + f["rescaled"],
    # Counts of work.
    "calls": lambda f: np.ones_like(f["rows"]),
    "runs": lambda f: f["rows"] * f["groups"],
    "window_reads": lambda f: f["runs"] * f["taps"] * f["depth"],
    "matrix_elements": lambda f: f["groups"] * f["taps"] * f["depth"] * f["columns"],
    "macs": lambda f: f["window_reads"] * f["columns"],
    "reduction": lambda f: f["depth"] * f["taps"],
    "lines": lambda f: f["writes"] / f["inner_length"],
    "elements": lambda f: f["reads"] + f["writes"],
    "weight_elements": lambda f: f["weight_bytes"] / np.maximum(f["item_bytes"], 1),
    "cache_elements": lambda f: f["matrix_elements"] * (f["weight_bytes"] == 0),  # attention's second operand
    "macs_past_one_row": lambda f: f["macs"] - f["matrix_elements"],
    # An accelerator's arithmetic takes time only where it outlasts the fetching of the weights.
    "macs_past_fetch": lambda f: f["matrix_elements"] * np.maximum(f["rows"] - 256, 0),
    # Counts of bytes.
    "traffic": lambda f: f["elements"] * f["item_bytes"],
    # The lines of input and output that one pass of the window needs at once, in float32.
    "band": lambda f: 4 * f["span"] * f["width"] * (f["depth"] + f["columns"]),
    # With many rows, the next weights arrive while the last are still in use.
    "waited_weights": lambda f: f["weight_bytes"] / (1 + f["rows"] / 32),
    # A few rows use each weight so briefly that its fetch hides their arithmetic. Many rows hide the fetch.
    "unhidden_weights": lambda f: f["weight_bytes"] * np.interp(f["rows"], (2, 12, 64, 256), (0, 1, 1, 0)),
    # Between two runs of a kernel, the rest of its model pushes its code and its buffers out of the caches.
    "others": lambda f: f["footprint"] + f["model_traffic"] - f["weight_bytes"] - f["traffic"],
    # Factors, most of which say from 0 to 1 whether a kernel takes some path.
    "few_rows": lambda f: np.interp(f["rows"], (64, 196), (1, 0)),
    "one_row": lambda f: _when(f["rows"] == 1),
    "batched": lambda f: _when(f["rows"] >= BLAS_ROWS),
    "unbatched": lambda f: 1 - f["batched"],
    "some_rows": lambda f: f["unbatched"] * (f["rows"] > 1),
    "by_query": lambda f: _when(f["rows"] < FLASH_TILE_ROWS),
    "in_query_tiles": lambda f: 1 - f["by_query"],
    "grouped": lambda f: _when(f["groups"] > 1),
    "strided": lambda f: _when(f["stride"] > 1),
    "windowed": lambda f: _when(f["taps"] > 1),
    "wide_window": lambda f: _when(f["taps"] > 9),
    "narrow": lambda f: np.interp(f["columns"], (4, 32), (1, 0)),
    "wide": lambda f: np.interp(f["columns"], (128, 1024), (0, 1)),
    "long_sum": lambda f: np.interp(f["reduction"], (1024, 8192), (0, 1)),
    "capped_span": lambda f: np.minimum(f["span"], 11),
    "per_line": lambda f: 1 / f["width"],
    "stacked": lambda f: _when(
        (f["width"] > 1) & (f["rows"] > 3 * f["width"] ** 2)
    ),  # far more lines than a square has
    "volume": lambda f: _when(f["frames"] > 1),
    # Winograd's method saves most of the arithmetic of a plain 3x3 convolution, and transforms its tensors and weights.
    "winograd": lambda f: _when(
        (f["taps"] == 9) & (f["span"] == 3) & (f["stride"] * f["dilation"] == 1) & (f["depth"] > 8)
    ),
    "direct": lambda f: 1 - f["winograd"],
    # A pool either slides, or has one window as wide as its image.
    "sliding": lambda f: _when(f["width"] > 1),
    "pooled": lambda f: _when(f["width"] == 1),
    "one_block": lambda f: _when(f["rows"] <= f["reduced"]),  # no axis before the reduced ones has several elements
    "unaligned": lambda f: _when(f["columns"] % 4 > 0),
    "depth_unaligned": lambda f: _when(f["depth"] % 4 > 0),
    # A vector holds eight channels in float16, and four take a slower path.
    "in_fours": lambda f: _when(f["columns"] % 8 == 4),
    "depth_in_fours": lambda f: _when(f["depth"] % 8 == 4),
    "gapped": lambda f: _when(f["dilation"] > 1),
    "clamping": lambda f: _when(f["clamp"] > 0),
    "clamping_apart": lambda f: _when(f["clamp"] > 1),
    # Steps of a large power of two bytes all land in the same few sets of a cache.
    "aliased": lambda f: np.interp(
        np.max([f[f"{name}_alignment"] for name in ("rows", "columns", "span")], axis=0) * f["item_bytes"],
        (256, 2048),
        (0, 1),
    ),
    "rows_alignment": lambda f: _alignment(f["rows"]),
    "columns_alignment": lambda f: _alignment(f["columns"]),
    "depth_alignment": lambda f: _alignment(f["depth"]),
    "span_alignment": lambda f: _alignment(f["span"]),
    "columns_tail": lambda f: _up(f["columns"], 32) - f["columns"],
}


@lru_cache(1 << 10)
def _formula(name: str) -> Callable[[Features], Array]:
    """Raises KeyError for text that is no feature."""
    if name in _DERIVED:
        return _DERIVED[name]
    if name.startswith(_BY_SAMPLE) and ":" not in (inner := name.removeprefix(_BY_SAMPLE)):
        return lambda f: f["batch"] * f.of_one_sample[inner]
    if 1 < len(factors := name.split("*", _MAX_FACTORS)) <= _MAX_FACTORS:
        return lambda f: reduce(mul, map(f.__getitem__, factors))
    for pattern, family in _FAMILIES.items():
        if called := re.fullmatch(pattern, name):
            return partial(family, *called.groups())
    raise KeyError(name)


def _can_compute(names: Sequence[str], wholes: Sequence[Array]) -> bool:
    try:
        Features(np.ones((1, len(SIZE_FIELDS))), wholes).matrix(names)
    except KeyError:
        return False
    return True


@lru_cache(1 << 10)
def is_feature(name: str) -> bool:
    return _can_compute([name], [np.ones(1)] * len(_WHOLES))


def reads_whole_model(names: Sequence[str]) -> bool:
    """Whether any of these features depends on more than its own kernel."""
    return not _can_compute(names, [])


_TREE_FEATURES = """
rows columns depth groups taps span stride dilation width valid edge operands reuses_input clamp curve residual
weight_bytes traffic macs reduction rows_alignment columns_alignment depth_alignment span_alignment columns_tail
"""
# What the learned correction may look at. Given the size of the whole model, it would learn each network's noise.
TREE_FEATURES = tuple(_TREE_FEATURES.split())
RANGED = ("macs", "traffic", "weight_bytes", "taps")  # what the trained range is stated in
