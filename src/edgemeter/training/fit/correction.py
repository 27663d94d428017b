"""The learned part of the cost models: boosted trees on what the additive part misses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.features import RANGED, TREE_FEATURES, Array
from edgemeter.predictor.file import TREE_NODE, CostModel, PredictorFile
from edgemeter.records.errors import brief
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.solver import Fit, robust_weight

_DEPTH = 5

_OUTLIER = 0.12  # errors past this share count less and less
_MIN_EVIDENCE = 12.0  # probes' worth of a key's time, below which trees would only fit noise
_SETTINGS = {
    "learning_rate": 0.14,
    "max_depth": _DEPTH,
    "num_leaves": 14,
    "min_data_in_leaf": 4,
    "min_sum_hessian_in_leaf": 2.0,
    "lambda_l2": 3.0,
    "feature_fraction": 0.7,
    "extra_trees": True,
    "num_threads": 1,
    "deterministic": True,
    "force_row_wise": True,
    "verbosity": -1,
}


class Boosting(NamedTuple):
    features: tuple[str, ...] = TREE_FEATURES
    ranged: tuple[str, ...] = RANGED
    shared_by_op: bool = False  # one forest for all the variants of an op
    max_rounds: int = 90
    settings: Mapping[str, float] = {}


class Forest:
    """Trees of every key, flattened as the predictor file stores them."""

    def __init__(self) -> None:
        self.nodes: list[tuple[int, int, float]] = []
        self.roots: dict[str, list[int]] = {}
        self.warnings: list[str] = []

    def add(self, keys: Sequence[str], tree: dict[str, Any]) -> None:
        for key in keys:
            self.roots.setdefault(key, []).append(len(self.nodes))
        pending = [(len(self.nodes), tree)]
        self.nodes.append((0, 0, 0.0))
        for at, node in pending:
            if "leaf_value" in node:
                self.nodes[at] = (0, at, node["leaf_value"])
            else:
                child = len(self.nodes)
                self.nodes[at] = (node["split_feature"], child, node["threshold"])
                self.nodes += [(0, 0, 0.0)] * 2
                pending += [(child, node["left_child"]), (child + 1, node["right_child"])]


def cost_models_of(data: Dataset, found: Fit, boosting: Boosting, base: PredictorFile) -> tuple[PredictorFile, Array]:
    """`base` with the fit's coefficients and trees on top of them, and each kernel's time by both."""
    kernel_ms, models = np.zeros(len(data.probe)), {}
    for key, coefficients in found.coefficients.items():
        members = data.members.get(key, np.zeros(0, np.intp))
        features, trained = data.features(key), data.sample_weight[data.probe[members]] > 0
        kernel_ms[members] = list(coefficients.values()) @ features.matrix(list(coefficients))
        limits = {name: float(features[name][trained].max()) for name in boosting.ranged if trained.any()}
        models[key] = CostModel(samples=int(trained.sum()), spread=0.0, coefficients=coefficients, limits=limits)
    forest, kernel_ms = _correct(data, kernel_ms * data.times, boosting)
    return replace(
        base,
        kinds={key: replace(model, trees=tuple(forest.roots.get(key, ()))) for key, model in models.items()},
        notes=tuple(forest.warnings),
        tree_features=boosting.features,
        tree_depth=_DEPTH,
        tree_nodes=np.array(forest.nodes, TREE_NODE).tobytes(),
    ), kernel_ms


def _correct(data: Dataset, kernel_ms: Array, boosting: Boosting) -> tuple[Forest, Array]:
    """The trees, and each kernel's corrected time. Models with no weight are corrected, but teach nothing."""
    forest, kernel_ms = Forest(), kernel_ms.copy()
    groups: dict[str, list[KernelKey]] = {}
    for key in data.members:
        groups.setdefault(f"{key.op}/{key.precision}" if boosting.shared_by_op else key, []).append(key)
    members = {name: np.concatenate([data.members[key] for key in keys]) for name, keys in groups.items()}
    shares = kernel_ms / data.totals(kernel_ms)[data.probe]
    evidence = {
        name: float(np.sum(data.sample_weight * np.bincount(data.probe[each], shares[each], len(data.ms)) ** 2))
        for name, each in members.items()
    }
    names = [name for name in sorted(evidence, key=evidence.__getitem__) if evidence[name] >= _MIN_EVIDENCE]
    names = names if boosting.max_rounds else []
    features = {name: data.features_at(members[name]).matrix(boosting.features).T.astype(np.float32) for name in names}
    try:
        for name in names * 2:  # twice round, so that no key keeps an error that belongs to another
            rounds = int(min(5 + evidence[name] / 5, boosting.max_rounds / 2))
            for tree in _boost(data, members[name], kernel_ms, features[name], rounds, boosting):
                forest.add(groups[name], tree)
    except OSError as error:
        forest.warnings.append(
            f"the fit is less accurate, because LightGBM did not load ({brief(error)}); install OpenMP"
        )
    return forest, kernel_ms


def _boost(
    data: Dataset,
    members: NDArray[np.intp],
    kernel_ms: Array,
    features: NDArray[np.float32],
    rounds: int,
    boosting: Boosting,
) -> list[dict[str, Any]]:
    """Only sums are observed, so each kernel takes its probe's error in proportion to its share of the time."""
    import lightgbm

    packed = np.ascontiguousarray(features).view(f"V{features.itemsize * features.shape[1]}").ravel()
    _, first, which = np.unique(packed, return_index=True, return_inverse=True)
    distinct = features[first]
    probes, probe = np.unique(data.probe[members], return_inverse=True)
    base, measured, sample_weight = kernel_ms[members], data.ms[probes], data.sample_weight[probes]
    slow_reach = data.slow_reach[probes]
    others = np.maximum(data.totals(kernel_ms)[probes] - np.bincount(probe, base), 1e-9)

    def objective(scores: Array, _: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        ms = base * np.exp(scores)[which]
        own = np.bincount(probe, ms)
        total = own + others
        error = np.log(total / measured)
        weight = sample_weight * robust_weight(error, _OUTLIER, slow_reach) / total
        gradient, hessian = ms * (weight * error)[probe], ms * (weight * own / total)[probe]
        return np.bincount(which, gradient), np.bincount(which, hessian) + 1e-12

    if len(distinct) < 2:
        return []
    params = {"min_data_in_bin": 2, "max_bin": 63, "verbosity": -1, "feature_pre_filter": False, "num_threads": 1}
    table = lightgbm.Dataset(distinct, np.zeros(len(distinct)), params=params)
    booster = lightgbm.train({**_SETTINGS, **boosting.settings, "objective": objective}, table, rounds)
    kernel_ms[members] *= np.exp(booster.predict(distinct, raw_score=True, num_threads=1))[which]
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
