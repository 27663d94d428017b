"""The one fit: positive coefficients for sums of terms, pulled toward a prior where the timings say little.

A coefficient is its prior cost times one factor for each group that it is in. The loss is robust, on the logarithm
of the sum. Factors have a log-gamma prior: a device may well lack a cost, but it is unlikely to have a huge one.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.features import Array
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import Effect, Prior

_COMMON = Effect((), 100.0, 1e-3)  # one free factor for all coefficients
_MAX_STEP = 2.0
_FEW_ROWS = 400  # timings. Up to that, a step is solved for in their terms
_ONE_BLOCK = 600  # coefficients. Past that, each kernel key is a block, and conjugate gradients join the blocks


class Fit(NamedTuple):
    coefficients: dict[KernelKey, dict[str, float]]  # by kernel key and feature
    ms: Array  # what they give each model of the data, those with no weight too


def fit(data: Dataset, prior: Prior, steps: int = 80) -> Fit:
    """The most likely coefficients, for the models that have a sample weight."""
    design, costs = data.design(tuple(prior.costs)), np.array(list(prior.costs.values()))
    rows = np.flatnonzero(data.sample_weight)
    weight = data.sample_weight[rows] * min(1, prior.max_evidence / len(rows)) / prior.noise**2
    scaled = design[rows] @ sparse.diags_array(costs)
    slow_reach = np.minimum(data.slow_reach[rows], prior.slow_reach)
    factors = [_solve(scaled, data.ms[rows], weight, slow_reach, prior, each, steps) for each in prior.effects]
    values = costs * np.mean(factors, 0)
    coefficients: dict[KernelKey, dict[str, float]] = {}
    for term, value in zip(prior.costs, values.tolist(), strict=True):
        own = coefficients.setdefault(term.key, {})
        if value:
            own[term.feature] = float(f"{min(own.get(term.feature, 0) + value, 1e30):.6g}")
    return Fit(coefficients, design @ values)


def _reach_of(error: Array, reach: float, slow_share: Array) -> Array:
    """Past which an error counts less and less. It is shorter for a timing that is slower than the fit."""
    return np.where(error < 0, reach * slow_share, reach)


def robust_weight(error: Array, reach: float, slow_share: Array) -> Array:
    """1 for an error within its reach, and less past it."""
    return np.minimum(1, _reach_of(error, reach, slow_share) / np.maximum(np.abs(error), 1e-9))


def _numbered(groups: Sequence[Any]) -> Any:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def _indicator(columns: Any, width: int) -> Any:
    """A matrix with a 1 in each of the columns that a row lists."""
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((np.ones(columns.size), columns.ravel(), starts), shape=(len(columns), width))


def _solve(
    design: Any, ms: Array, weight: Array, slow_reach: Array, prior: Prior, effects: Sequence[Effect], steps: int
) -> Array:
    """What each term's cost is multiplied by, from damped Gauss-Newton steps."""
    terms, noise, target = list(prior.costs), prior.noise, np.log(ms)
    groups = np.array([[0] * len(terms), *(_numbered(list(map(attrgetter(*e.fields), terms))) for e in effects)]).T
    counts = groups.max(axis=0) + 1
    sigmas, skews = np.repeat([effect[1:] for effect in (_COMMON, *effects)], counts, axis=0).T
    groups += np.cumsum(counts) - counts
    # Terms that are in the same groups are one column. Those that no timing depends on follow their groups.
    tied = _numbered(list(map(tuple, groups.tolist())))
    design = design @ _indicator(tied[:, None], tied.max() + 1)
    seen = np.flatnonzero(design.sum(axis=0))
    design, first = design[:, seen].tocsc(), np.unique(tied, return_index=True)[1][seen]
    members = _indicator(groups[first], len(sigmas))
    is_wide = len(ms) <= _FEW_ROWS and len(ms) < len(seen)
    keys = _numbered([terms[index].key if len(seen) > _ONE_BLOCK and not is_wide else "" for index in first])
    spans = [slice(*ends) for ends in pairwise((0, *np.flatnonzero(np.diff(keys)) + 1, len(seen)))]
    blocks = [(rows := np.unique(design[:, span].indices), design[:, span][rows].toarray()) for span in spans]
    shared = np.sum([members[span].sum(axis=0) > 0 for span in spans], axis=0) > 1
    shared[0] = True  # eliminating the free factor would lose most digits of a step
    by_factor = members.T.tocsr()
    own_factors = [(columns := np.unique(members[span].indices), members[span][:, columns].toarray()) for span in spans]

    def loss(at: Array) -> float:
        error, tilted = np.log(design @ np.exp(members @ at)) - target, skews * at
        size, reach = np.abs(error), _reach_of(error, noise, slow_reach)
        misfit = np.where(size < reach, size**2 / 2, reach * (size - reach / 2))
        return float(weight @ misfit + ((np.expm1(tilted) - tilted) / (skews * sigmas) ** 2).sum())

    def newton_step(at: Array) -> Array:
        values, tilted = np.exp(members @ at), skews * at
        error = np.log(total := design @ values) - target
        robust = weight * robust_weight(error, noise, slow_reach) / total**2
        slope = values * (design.T @ (robust * total * error))
        secant = np.divide(np.expm1(tilted), tilted, out=np.ones_like(tilted), where=tilted != 0)
        variance = sigmas**2 / np.maximum(np.exp(tilted), secant)
        gradient = by_factor @ slope + np.expm1(tilted) / (skews * sigmas**2)
        if is_wide:
            jacobian = by_factor @ (blocks[0][1] * values).T * np.sqrt(robust)
            return _step_by_rows(jacobian, variance, gradient)

        def curvature(step: Array) -> Any:
            moved = members @ step
            bent = values * (design.T @ (robust * (design @ (values * moved)))) + np.abs(slope) * moved
            return members.T @ bent + step / variance

        own = [
            (block.T * robust[rows]) @ block * np.outer(values[span], values[span]) + np.diag(np.abs(slope[span]))
            for span, (rows, block) in zip(spans, blocks, strict=True)
        ]
        inverse = _block_inverse(own, own_factors, members, variance, shared)
        if len(spans) == 1:
            return inverse(gradient)
        system, guess = (LinearOperator((len(at),) * 2, each, dtype=float) for each in (curvature, inverse))
        return np.asarray(cg(system, gradient, rtol=0.02, maxiter=12, M=guess)[0])

    factors = np.zeros(len(sigmas))
    factors[0] = np.median(target - np.log(design.sum(axis=1)))
    best = loss(factors)
    for _ in range(steps):
        step = newton_step(factors)
        step *= min(1, _MAX_STEP / max(np.abs(members @ step).max(), 1e-9))
        for _ in range(12):
            if (found := loss(factors - step)) <= best:
                break
            step /= 2
        else:
            break
        factors -= step
        best, gain = found, best - found
        if gain < (0.02 if len(spans) == 1 else 5e-4 * best):
            break
    return np.asarray(np.exp(factors[groups].sum(axis=1)))


def _step_by_rows(jacobian: Array, variance: Array, gradient: Array) -> Array:
    """By Woodbury's identity, the system to solve has a row for each timing and not for each factor."""
    scaled = jacobian.T * variance
    system = scaled @ jacobian + np.eye(jacobian.shape[1])
    return np.asarray(variance * gradient - scaled.T @ np.linalg.solve(system, scaled @ gradient))


def _block_inverse(
    curvatures: list[Array], own_factors: list[tuple[Any, Array]], members: Any, variance: Array, shared: Any
) -> Callable[[Array], Array]:
    """Solves for a step as if no timing joined two blocks. Factors that only one block has are eliminated first.

    `own_factors` has, for each block, the factors of its terms and those columns of `members`.
    """
    private_variance = variance * ~shared
    private = members @ sparse.diags_array(private_variance)
    across = members[:, np.flatnonzero(shared)]
    reduced = sparse.block_diag(
        [
            np.linalg.solve(np.eye(len(block)) + block @ (own * private_variance[columns]) @ own.T, block)
            for block, (columns, own) in zip(curvatures, own_factors, strict=True)
        ],
        "csr",
    )
    system = linalg.lu_factor((across.T @ reduced @ across).toarray() + np.diag(1 / variance[shared]))

    def inverse(gradient: Array) -> Array:
        moved = private @ gradient
        common = linalg.lu_solve(system, gradient[shared] - across.T @ (reduced @ moved))
        step: Array = variance * (gradient - members.T @ (reduced @ (moved + across @ common)))
        step[shared] = common
        return step

    return inverse
