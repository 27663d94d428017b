"""How sure a fit is of its answers."""

import math
from itertools import groupby, pairwise

import numpy as np

from edgemeter.predictor.features import Array
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import Prior
from edgemeter.training.fit.solver import Fit

_MOST_LEVERAGE = 0.99


def left_out_sigmas(data: Dataset, prior: Prior, found: Fit) -> Array:
    """For each model: the sigma of the logarithm of its fitted time, had it not been timed itself.

    It is Laplace's approximation, with each kernel key apart from the others.
    """
    terms = tuple(prior.costs)
    design = data.design(terms).tocsc()
    values = np.array([found.coefficients[term.key].get(term.feature, 0) for term in terms])
    precision = data.sample_weight / prior.noise**2
    own_sigma = math.hypot(*(effect.sigma for effect in prior.effects[0] if "kind" in effect.fields))
    variance = np.zeros(len(data.ms))
    ends = np.cumsum([0, *(len(list(own)) for _, own in groupby(term.key for term in terms))])
    for start, end in pairwise(ends):
        block = design[:, start:end]
        rows = np.unique(block.indices)
        shares = block[rows].toarray() * values[start:end] / found.ms[rows, None]
        curvature = (shares.T * precision[rows]) @ shares + np.eye(end - start) / own_sigma**2
        own = np.einsum("ij,ji->i", shares, np.linalg.solve(curvature, shares.T))
        variance[rows] += own / (1 - np.minimum(own * precision[rows], _MOST_LEVERAGE))
    return np.sqrt(variance)
