"""A predictor's cost models as arrays, so that any number of kernels is estimated in one call."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgemeter.graph.dtypes import BLOCK_DTYPES
from edgemeter.graph.ops import Op
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.rows import PACKED_PRECISIONS, KernelKey
from edgemeter.predictor import threads
from edgemeter.predictor.domain import OP_PLACES
from edgemeter.predictor.features import Array, Features, reads_whole_model
from edgemeter.predictor.file import TREE_NODE, PredictorFile
from edgemeter.predictor.machine import USUAL_MACHINE, USUAL_TILE

_RANGE_SLACK = 2.0  # the additive part carries this far past the largest probe
_MAX_CORRECTION = 3.0
_CHUNK = 256  # kernels, whose places in the trees then stay in the cache
_SLOW_PATHS = frozenset(("rescaled", "strided", "mirror", "blocked"))
# Whose cost stands in for a precision that was not probed.
_NEAREST_PRECISION = {"qdq": "int8", "uint8": "int8", "int16": "int8", "int4": "dynamic", "int64": "int32"}
_NEAREST_PRECISION |= {name: "int4_float" if name.endswith("float") else "int4" for name in PACKED_PRECISIONS}
_NEAREST_PRECISION |= {"int4_float": "int4", "int2": "int4", "uint16": "int16"}
_NEAREST_PRECISION |= dict.fromkeys(BLOCK_DTYPES, "q4_k") | {"q4_k": "int4", "q8_0": "dynamic"}
_NEAREST_PRECISION |= {"f16": "float32", "bf16": "f16"}
_PRODUCTS = Op.DENSE, Op.MATMUL


class Match(NamedTuple):
    row: int
    key: KernelKey


class _OnDemand(dict[KernelKey, int | None]):
    def __init__(self, find: Callable[[KernelKey], int | None]) -> None:
        self._find = find

    def __missing__(self, key: KernelKey) -> int | None:
        self[key] = found = self._find(key)
        return found


class CostModels:
    def __init__(self, stored: PredictorFile) -> None:
        models = list(stored.kinds.values())
        self.terms = sorted({name for model in models for name in model.coefficients})
        self.ranged = sorted({name for model in models for name in model.limits})
        self.coefficients = np.array([[model.coefficients.get(t, 0.0) for t in self.terms] for model in models])
        self.limits = np.array([[model.limits.get(name, np.inf) for name in self.ranged] for model in models])
        self._reach = (self.limits * _RANGE_SLACK + 4096 * (self.limits == 0)).T.copy()
        self.machine = stored.machine or USUAL_MACHINE
        self._tiles = np.array([self.machine.tile_of(key) for key in stored.kinds]) if stored.machine else None
        self.sigmas = np.array([model.spread for model in models])
        scaling = next((scaling for scaling in stored.scalings if scaling.threads == stored.setup.threads), None)
        self._scaling = np.array([scaling.kinds[key] for key in stored.kinds]) if scaling else None
        self._matches: dict[KernelKey, Match | None] = {key: Match(row, key) for row, key in enumerate(stored.kinds)}
        self._trained = {key: model.samples for key, model in stored.kinds.items()}
        self.own_keys = list(stored.kinds)
        self.timed_keys = [key for key, samples in self._trained.items() if samples]
        self.is_from_table = stored.model_format == ANY_FORMAT
        self.is_simulated = bool(stored.setup.simulator)
        # Every key that has been met has a number, and by it a cost model's row. None: no cost model stands in for it.
        self.numbers = _OnDemand(self._number)
        self.keys: list[KernelKey] = []
        self.rows = self.ops = np.zeros(0, np.intp)
        self.falls_back = self.convolves = np.zeros(0, bool)

        nodes = np.frombuffer(stored.tree_nodes, TREE_NODE)
        nodes = np.append(nodes, np.array([(0, nodes.size, 0)], TREE_NODE))  # a leaf worth 0 pads short forests
        leaf = nodes["child"] == np.arange(nodes.size)
        self.tree_features, self.depth = stored.tree_features, stored.tree_depth
        self.feature, self.child = nodes["feature"].astype(np.intp), nodes["child"].astype(np.intp)
        self.threshold = np.where(leaf, np.inf, nodes["number"]).astype(np.float32)
        self.value = np.where(leaf, nodes["number"], 0).astype(np.float64)
        self.roots = np.full((len(models), max(len(model.trees) for model in models)), nodes.size - 1, np.intp)
        for row, model in zip(self.roots, models, strict=True):
            row[: len(model.trees)] = model.trees
        self._corrected = np.array([bool(model.trees) for model in models])
        self._terms_of = lru_cache(256)(self._used_terms)

    @cached_property
    def reads_whole_model(self) -> bool:
        return reads_whole_model([*self.terms, *self.ranged, *self.tree_features])

    @cached_property
    def trees_read_whole_model(self) -> bool:
        return reads_whole_model(self.tree_features)

    def _number(self, key: KernelKey) -> int | None:
        # A table's model is priced as a converter would leave it, and converters choose the sign of 8-bit data.
        if self.is_from_table and key.precision == "uint8" and key not in self._trained:
            return self.numbers[KernelKey.of(key.op, "int8", key.variant)]
        if not (match := self.match(key)):
            return None
        self.rows = np.append(self.rows, match.row)
        self.ops = np.append(self.ops, OP_PLACES[key.op])
        self.falls_back = np.append(self.falls_back, not self._trained.get(key))
        self.convolves = np.append(self.convolves, key.op.family == "conv")
        self.keys.append(key)
        return len(self.keys) - 1

    def for_one_row(self, number: int) -> int:
        """Of a product of several rows: the number of the key for the same with one. -1 for any other kernel."""
        key = self.keys[number]
        if key.op not in _PRODUCTS or key.variant:
            return -1
        single = self.numbers[KernelKey.of(key.op, key.precision, "vector")]
        return -1 if single is None else single

    def match(self, key: KernelKey) -> Match | None:
        """The key's own cost model, or else the nearest one: another variant, a like op, another precision."""
        if key not in self._matches:
            self._matches[key] = self._nearest(key)
        return self._matches[key]

    def _nearest(self, wanted: KernelKey) -> Match | None:
        ops = [wanted.op]
        while fallback := ops[-1].fallback:
            ops.append(fallback)
        precisions = [wanted.precision]
        while precisions[-1] != "float32":
            precisions.append(_NEAREST_PRECISION.get(precisions[-1], "float32"))
        alike = [key for key in self._trained if key.is_portable == wanted.is_portable]
        for keys, precision, op in product((alike, self._trained), precisions, ops):
            if found := [key for key in keys if key.op is op and key.precision == precision]:
                best = max(found, key=lambda key: (_likeness(key.variant, wanted.variant), self._trained[key]))
                return self._matches[best]
        return None

    def features(self, rows: NDArray[np.intp], sizes: Array, wholes: Sequence[Array]) -> Features:
        """Of kernels whose cost models are in `rows`."""
        return Features(sizes, wholes, self.machine, USUAL_TILE if self._tiles is None else self._tiles.take(rows, 0))

    def estimate(self, rows: NDArray[np.intp], features: Features, factors: Array | None = None) -> Array:
        """Milliseconds for kernels whose cost models are in `rows`. `factors` are their corrections, if known."""
        terms, coefficients = self._terms_of(frozenset(rows.tolist()))
        products = features.matrix(terms) * coefficients.take(rows, 1)
        ms: Array = products.cumsum(axis=0)[-1]  # in order, where `sum` would add a lone kernel's terms in pairs
        ms *= self.correction(rows, features) if factors is None else factors
        return ms if self._scaling is None else np.asarray((threads.terms(ms) * self._scaling[rows].T).sum(axis=0))

    def _used_terms(self, rows: frozenset[int]) -> tuple[list[str], Array]:
        """Those that any of these cost models has, with a row of coefficients for each."""
        is_used = np.count_nonzero(self.coefficients[list(rows)], axis=0) > 0
        is_used[0] = True
        return list(compress(self.terms, is_used)), np.ascontiguousarray(self.coefficients[:, is_used].T)

    def correction(self, rows: NDArray[np.intp], features: Features) -> Array:
        """What the trees multiply each kernel's additive cost by."""
        factors = np.ones(len(rows))
        if self.tree_features and len(corrected := self._corrected[rows].nonzero()[0]):
            with np.errstate(over="ignore"):  # infinity is past every threshold too
                tree_features = features.matrix(self.tree_features).T.astype(np.float32, order="C")
            for start in range(0, len(corrected), _CHUNK):
                part = corrected[start : start + _CHUNK]
                factors[part] = self._walk(self.roots[rows[part]], tree_features[part])
        return factors

    def _walk(self, at: NDArray[np.intp], tree_features: NDArray[np.float32]) -> Array:
        offsets = np.arange(0, tree_features.size, tree_features.shape[1])[:, None]
        for _ in range(self.depth):
            at = self.child.take(at) + (tree_features.take(self.feature.take(at) + offsets) > self.threshold.take(at))
        total: Array = self.value.take(at).sum(axis=1)
        return np.exp(np.minimum(np.maximum(total, -_MAX_CORRECTION), _MAX_CORRECTION))

    def outside(self, rows: NDArray[np.intp], features: Features) -> NDArray[np.bool_]:
        """Which kernels are well past what their cost model was trained on."""
        if not self.ranged:
            return np.zeros(len(rows), bool)
        return np.asarray((self._reach.take(rows, 1) < features.matrix(self.ranged)).any(axis=0))


def _likeness(a: str, b: str) -> tuple[bool, int]:
    """A slow path, such as `rescaled`, says more about the cost than the rest of a variant's name."""
    ours, theirs = set(a.split("_")), set(b.split("_"))
    return _SLOW_PATHS & ours == _SLOW_PATHS & theirs, -len(ours ^ theirs)
