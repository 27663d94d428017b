"""Learning how the error grows on networks unlike those in the table, by leaving whole clusters of them out.

The predictor stores up to 64 summaries of its networks: the share of each op, and the count, size and arithmetic of the
kernels. A model that is far from them all gets a wider interval, and the same estimate.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from edgemeter.predictor.domain import DESCRIPTORS, OP_PLACES, TrainingDomain, descriptors
from edgemeter.predictor.features import Array, Features
from edgemeter.records.results.evaluation import Z90
from edgemeter.training.fit.dataset import Kernels

_CENTRES, _CLUSTERS = 64, 10
_CENTRES_OF_A_FAMILY = 3
_WITNESSES = 3  # families that must lie as far away, for their errors to speak for that distance
_MAX_ROWS = 2500
_MIN_RADIUS = 0.03
_MIN_SLOPE, _UNKNOWN_SLOPE, _MAX_SLOPE = 0.15, 0.4, 0.6

Refit = Callable[[NDArray[np.intp]], Array]  # trains on some rows, and predicts all


def learn_domain(models: Sequence[Kernels], ms: Array, sigma: float, refit: Refit) -> TrainingDomain:
    rows = np.random.default_rng(0).permutation(len(models))[:_MAX_ROWS]
    names, points = _described([models[row] for row in rows])
    centres = _centres(points, min(_CENTRES, max(len(points) // 4, 1)))
    radius = max(float(np.percentile(_distances(points, centres).min(axis=1), 90)), _MIN_RADIUS)
    cluster = _distances(points, _centres(points, min(_CLUSTERS, max(len(points) // 4, 1)))).argmin(axis=1)
    needed: list[float] = []
    for label in np.unique(cluster) if cluster.any() else ():
        out = cluster == label
        beyond = _distances(points[out], _centres(points[~out], len(centres))).min(axis=1) - radius
        error = np.log(refit(rows[~out]) / ms)[rows[out]]
        strange = beyond > radius
        needed += (np.maximum((error[strange] / Z90) ** 2 - sigma**2, 0) / beyond[strange]).tolist()
    slope = max(float(np.percentile(needed, 92)) ** 0.5, _MIN_SLOPE) if len(needed) >= 20 else _UNKNOWN_SLOPE
    return _domain(names, centres, radius, slope)


def domain_of_families(models: Sequence[Kernels], families: Sequence[str]) -> tuple[TrainingDomain, Array]:
    """For errors that are measured by leaving out a family. With each model's distance from the other families."""
    names, points = _described(models)
    labels = np.array(families)
    centres = {family: _centres(points[labels == family], _CENTRES_OF_A_FAMILY) for family in sorted(set(families))}
    distances = np.zeros(len(points))
    for family in centres if len(centres) > 1 else ():
        others = np.concatenate([own for other, own in centres.items() if other != family])
        distances[labels == family] = _distances(points[labels == family], others).min(axis=1)
    gaps = sorted(max(float(np.median(distances[labels == family])), _MIN_RADIUS) for family in centres)
    domain = _domain(names, np.concatenate(list(centres.values())), gaps[-_WITNESSES:][0], _UNKNOWN_SLOPE)
    return replace(domain, near=round(float(np.median(gaps)), 4)), distances


def _domain(names: list[str], centres: Array, radius: float, slope: float) -> TrainingDomain:
    return TrainingDomain(
        centres=tuple({n: round(float(v), 4) for n, v in zip(names, centre, strict=True) if v} for centre in centres),
        radius=round(min(radius, 10), 4),
        slope=round(min(slope, _MAX_SLOPE), 4),
    )


def descriptors_of(models: Sequence[Kernels]) -> Array:
    owners = np.arange(len(models)).repeat([len(model.keys) for model in models])
    ops = np.array([OP_PLACES[key.op] for model in models for key in model.keys])
    features = Features(np.concatenate([model.sizes for model in models]), [])
    sums = (np.bincount(owners, weights).tolist() for weights in (None, features["writes"], features["macs"]))
    return descriptors(owners, ops, list(zip(*sums, strict=True)))


def _described(models: Sequence[Kernels]) -> tuple[list[str], Array]:
    """The descriptors that any of them has, with a row for each model."""
    found = descriptors_of(models)
    used = sorted(np.flatnonzero(found.any(axis=0)), key=DESCRIPTORS.__getitem__)
    return [DESCRIPTORS[place] for place in used], found[:, used]


def _distances(points: Array, centres: Array) -> Array:
    found: Array = np.linalg.norm(points[:, None] - centres, axis=2)
    return found


def _centres(points: Array, count: int) -> Array:
    """k-means, started from points far apart so that a small family gets a centre too."""
    chosen, gaps = [0], np.linalg.norm(points - points[0], axis=1)
    while len(chosen) < count and gaps.max() > 0:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is dropped here
        centres, labels = kmeans2(points, points[chosen], 5, minit="matrix")
    return np.asarray(centres[np.unique(labels)])
