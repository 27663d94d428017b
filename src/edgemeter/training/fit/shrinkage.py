"""Positive coefficients for sums of terms, pulled toward a prior where the timings say little.

A coefficient is its prior value times one factor for each group that it is in. The loss is robust, on the logarithm
of the sum. Factors have a log-gamma prior: a device may well lack a cost, but it is unlikely to have a huge one.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from edgemeter.predictor.features import Array

_NOISE = 0.04  # of one timing's logarithm; larger errors count less and less
_MAX_EVIDENCE = 4000  # rows' worth. Past that, more rows would only make the fit surer of its own simplifications
_MAX_STEPS, _MAX_STEP = 80, 2.0


class Effect(NamedTuple):
    groups: Sequence[Hashable]  # one for each coefficient
    spread: float  # of the logarithm of a group's factor
    skew: float = 1.0  # how much less likely a large factor is than a small one


class Prior(NamedTuple):
    logs: Array
    members: Array  # coefficients by factors
    spreads: Array
    skews: Array


def prior_over(values: Sequence[float], *effects: Effect) -> Prior:
    """The first factor is common to all coefficients, and free."""
    members, spreads, skews = [], [], []
    for groups, spread, skew in (Effect([0] * len(values), 100.0, 1e-3), *effects):
        index = {group: i for i, group in enumerate(dict.fromkeys(groups))}
        members.append(np.eye(len(index))[[index[group] for group in groups]])
        spreads += [spread] * len(index)
        skews += [skew] * len(index)
    return Prior(np.log(values), np.hstack(members), np.array(spreads), np.array(skews))


def solve(design: Array, ms: Array, prior: Prior) -> Array:
    """The most likely coefficients, by damped Gauss-Newton steps. `design` has a row for each timing."""
    seen = design.any(axis=0)
    design, logs, members = design[:, seen], prior.logs[seen], prior.members[seen]
    target, weight = np.log(ms), min(1, _MAX_EVIDENCE / len(ms)) / _NOISE**2
    factors = np.zeros(len(prior.spreads))
    factors[0] = np.median(target - np.log(design @ np.exp(logs)))

    def loss(at: Array) -> float:
        error, tilted = np.abs(np.log(design @ np.exp(logs + members @ at)) - target), prior.skews * at
        misfit = np.where(error < _NOISE, error**2 / 2, _NOISE * (error - _NOISE / 2)).sum()
        return float(weight * misfit + ((np.expm1(tilted) - tilted) / (prior.skews * prior.spreads) ** 2).sum())

    best = loss(factors)
    for _ in range(_MAX_STEPS):
        parts = design * np.exp(logs + members @ factors)
        total = parts.sum(axis=1)
        shares, error = parts / total[:, None], np.log(total) - target
        sample_weight = weight * np.minimum(1, _NOISE / np.maximum(np.abs(error), 1e-9))
        slope = shares.T @ (sample_weight * error)
        curvature = (shares.T * sample_weight) @ shares + np.diag(np.abs(slope))
        tilted = prior.skews * factors
        gradient = members.T @ slope + np.expm1(tilted) / (prior.skews * prior.spreads**2)
        secant = np.divide(np.expm1(tilted), tilted, out=np.ones_like(tilted), where=tilted != 0)
        slack = prior.spreads**2 / np.maximum(np.exp(tilted), secant)
        # Solved among the coefficients, which are fewer than the factors.
        system = np.eye(len(logs)) + curvature @ ((members * slack) @ members.T)
        step = slack * (gradient - members.T @ np.linalg.solve(system, curvature @ (members @ (slack * gradient))))
        step *= min(1, _MAX_STEP / max(np.abs(members @ step).max(), 1e-9))
        for _ in range(12):
            if (found := loss(factors - step)) <= best:
                break
            step /= 2
        else:
            break
        factors -= step
        best, gain = found, best - found
        if gain < 0.02:
            break
    result: Array = np.exp(prior.logs + prior.members @ factors)
    return result
