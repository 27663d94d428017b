"""The learned part of the cost models: boosted trees on what the additive part misses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemeter.predictor.features import TRAITS, Array
from edgemeter.predictor.stored import TREE_NODE
from edgemeter.training.additive import OUTLIER
from edgemeter.training.dataset import Dataset

DEPTH = 5

_MAX_ROUNDS = 90
_MIN_EVIDENCE = 12.0  # probes' worth of a kind's time, below which trees would only fit noise
_SETTINGS = {
    "learning_rate": 0.14,
    "max_depth": DEPTH,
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


class Forest:
    """Trees of every kind, flattened as the predictor file stores them."""

    def __init__(self) -> None:
        self.nodes: list[tuple[int, int, float]] = []
        self.roots: dict[str, list[int]] = {}

    def add(self, kind: str, tree: dict[str, Any]) -> None:
        self.roots.setdefault(kind, []).append(len(self.nodes))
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

    def to_bytes(self) -> bytes:
        return np.array(self.nodes, TREE_NODE).tobytes()


def fit_correction(data: Dataset, kernel_ms: Array) -> tuple[Forest, Array]:
    """The trees, and each kernel's corrected time. Raises OSError where LightGBM can't be loaded."""
    forest, kernel_ms = Forest(), kernel_ms.copy()
    traits = data.features.matrix(TRAITS).T.astype(np.float32)
    shares = kernel_ms / data.totals(kernel_ms)[data.probe]
    evidence = {
        kind: float(np.sum(data.trust * np.bincount(data.probe[members], shares[members], len(data.ms)) ** 2))
        for kind, members in data.kinds.items()
    }
    kinds = [kind for kind in sorted(evidence, key=evidence.__getitem__) if evidence[kind] >= _MIN_EVIDENCE]
    for _ in range(2):  # twice round, so that no kind keeps an error that belongs to another
        for kind in kinds:
            rounds = int(min(5 + evidence[kind] / 5, _MAX_ROUNDS / 2))
            for tree in _boost(data, data.kinds[kind], kernel_ms, traits, rounds):
                forest.add(kind, tree)
    return forest, kernel_ms


def _boost(
    data: Dataset, members: NDArray[np.intp], kernel_ms: Array, traits: NDArray[np.float32], rounds: int
) -> list[dict[str, Any]]:
    """Only sums are observed, so each kernel takes its probe's error in proportion to its share of the time."""
    import lightgbm

    probes, probe = np.unique(data.probe[members], return_inverse=True)
    base, measured, trust = kernel_ms[members], data.ms[probes], data.trust[probes]
    others = np.maximum(data.totals(kernel_ms)[probes] - np.bincount(probe, base), 1e-9)

    def objective(scores: Array, _: Any) -> tuple[Array, Array]:
        ms = base * np.exp(scores)
        own = np.bincount(probe, ms)
        total = own + others
        error = np.log(total / measured)
        weight = trust * np.minimum(1, 2 * OUTLIER / np.maximum(np.abs(error), 1e-9))
        share = ms / total[probe]
        return share * (weight * error)[probe], share * (weight * own / total)[probe] + 1e-12

    table = lightgbm.Dataset(
        traits[members],
        np.zeros(len(members)),
        params={"min_data_in_bin": 2, "max_bin": 63, "verbosity": -1, "feature_pre_filter": False},
    )
    if not np.ptp(traits[members], axis=0).any():
        return []
    booster = lightgbm.train({**_SETTINGS, "objective": objective}, table, rounds)
    kernel_ms[members] *= np.exp(booster.predict(traits[members], raw_score=True, num_threads=1))
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
