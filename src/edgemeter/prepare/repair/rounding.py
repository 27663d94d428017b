"""Rounding a layer's weights so that the errors cancel in its output, and correcting its bias for what is left.

Neighbouring pixels are much alike, and so are many channels. As in GPTQ, each weight's error is therefore passed on
to the weights that are not yet rounded. The quantizer then finds every weight on a step already.
"""

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.prepare.repair.linear import Linear
from edgemeter.prepare.repair.observing import Seen

_MOST_TERMS = 1200  # of each sum. Longer ones take long, and their errors matter less
_ROWS_FOR_A_CHANNEL = 2  # that it takes to learn how the channels go together
_DAMPING = 0.03


def nearest(matrix: Array, levels: int) -> Array:
    """As the quantizers round, with a scale for each output."""
    steps = _steps(matrix, levels)
    return np.asarray(np.rint(matrix / steps) * steps)


def _steps(matrix: Array, levels: int) -> Array:
    steps = np.abs(matrix).max((2, 3), keepdims=True) / levels
    return np.asarray(np.where(steps > 0, steps, 1))


def can_compensate(linear: Linear, seen: Seen) -> bool:
    _, _, inputs, taps = linear.matrix.shape
    is_known = len(seen.rows) >= _ROWS_FOR_A_CHANNEL * inputs
    return linear.node.op.family == "conv" and 1 < inputs * taps <= _MOST_TERMS and is_known


def likeness(linear: Linear, seen: Seen) -> tuple[Array, Array]:
    """The mean products of the layer's inputs: between the channels of each group, and between the taps."""
    groups, _, inputs, _ = linear.matrix.shape
    rows = seen.rows.astype(float).reshape(-1, groups, inputs).transpose(1, 0, 2)
    channels = rows.transpose(0, 2, 1) @ rows / rows.shape[1]
    own = np.arange(inputs)
    channels[:, own, own] = seen.power.reshape(groups, inputs)
    window = linear.node.attrs
    places = np.indices(window.kernel).reshape(len(window.kernel), -1).T * window.dilations
    return channels, seen.smoothness ** np.abs(places[:, None] - places).sum(2)


def compensated(linear: Linear, matrix: Array, seen: Seen, levels: int) -> Array:
    channels, taps = likeness(linear, seen)
    passing = np.einsum("gij,st->gisjt", _passing(channels), _passing(taps[None])[0])
    passing = passing.reshape(len(matrix), *[matrix[0, 0].size] * 2).transpose(0, 2, 1).astype(np.float32, order="C")
    steps = _steps(matrix, levels)
    exact = (matrix / steps).reshape(*matrix.shape[:2], -1).transpose(0, 2, 1).astype(np.float32, order="C")
    sets_scale = np.abs(exact).argmax(1)  # these stay, so that the quantizer finds the same steps
    rounded, errors = np.zeros_like(exact), np.zeros_like(exact)
    for term in range(exact.shape[1]):
        wanted = exact[:, term] - (passing[:, term : term + 1, :term] @ errors[:, :term])[:, 0]
        rounded[:, term] = np.rint(np.where(sets_scale == term, exact[:, term], wanted)).clip(-levels, levels)
        errors[:, term] = wanted - rounded[:, term]
    return np.asarray(rounded.transpose(0, 2, 1).reshape(matrix.shape) * steps, np.float32)


def _passing(products: Array) -> Array:
    """How much of each term's error goes to each later term."""
    own = np.arange(products.shape[1])
    damped = products.copy()
    powers = products[:, own, own]
    damped[:, own, own] += _DAMPING * (powers + np.median(powers, 1, keepdims=True)) + 1e-9 * (powers.max() or 1)
    factor = np.linalg.cholesky(np.linalg.inv(damped)).transpose(0, 2, 1)
    return np.asarray(factor / factor[:, own, own, None])


def variance(linear: Linear, errors: Array, seen: Seen) -> Array:
    """In each output, from these errors in the weights."""
    if not can_compensate(linear, seen):
        return np.asarray(np.einsum("goit,goit,gi->go", errors, errors, seen.power.reshape(len(errors), -1)).ravel())
    channels, taps = likeness(linear, seen)
    return np.asarray(((channels[:, None] @ errors @ taps) * errors).sum((2, 3)).ravel().clip(0))


def drift(errors: Array, seen: Seen) -> Array:
    """How far these errors in the weights shift the mean of each output."""
    means = seen.rows.mean(0).reshape(len(errors), -1)
    return np.asarray(np.einsum("goit,gi->go", errors, means).ravel(), np.float32)
