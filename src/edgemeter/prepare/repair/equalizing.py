"""Choosing a scale for each channel, which moves range from activations into the weights that read them, or back.

Each candidate is `peak ** a / weight ** (1 - a)`, as in SmoothQuant. Any rescaling of the model's own is undone by
it exactly, so the result does not depend on how the channels happened to be scaled.
"""

from collections.abc import Sequence

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.prepare.repair.linear import LEVELS, Linear
from edgemeter.prepare.repair.observing import ACTIVATION_STEPS, Seen

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 1.0)
_FAINTEST = 0.2  # of a typical channel's effect. One that the samples hardly reach is given room for this much


class _Reader:
    """A layer's weights, with each output counting alike."""

    def __init__(self, linear: Linear, seen: Seen) -> None:
        self.by_input = linear.by_input
        self.power = seen.power
        self.taps = linear.matrix.shape[3]
        squares = np.einsum("goit,goit->goi", linear.matrix, linear.matrix)
        energy = np.einsum("goi,gi->go", squares, self.power.reshape(len(squares), -1))
        self.importance = np.divide(1 / energy.size, energy, np.zeros_like(energy), where=energy > 0)
        self.largest = np.abs(linear.matrix).max(3)
        self.gains = np.einsum("goi,go->gi", squares, self.importance).ravel()  # of noise in each input

    def noise(self, scales: Array) -> float:
        """From rounding the weights, as a share of the outputs' power."""
        steps = (self.largest * self.by_input(scales.astype(np.float32))).max(2).astype(float) / LEVELS
        power = self.by_input(self.power / scales**2).sum(2) * self.taps
        return float((steps**2 / 12 * power * self.importance).sum())


def best_scales(rounded: Sequence[Seen], readers: Sequence[tuple[Linear, Seen]], least_gain: float) -> Array | None:
    """What the channels are best divided by. None unless that cuts the noise's power by the factor `least_gain`.

    `rounded` are the tensors with these channels, and `readers` the layers that undo the scale, with their inputs.
    """
    if not rounded or not all(np.isfinite(each.peaks).all() for each in rounded):
        return None
    layers = [_Reader(*each) for each in readers]
    gains = np.sum([each.gains for each in layers], 0)
    peaks = np.max([each.peaks for each in rounded], 0)
    ends = [(each.lows.min(0, initial=0), each.highs.max(0, initial=0)) for each in rounded]

    def noise(scales: Array) -> float:
        steps = np.array([(high / scales).max() - (low / scales).min() for low, high in ends]) / ACTIVATION_STEPS
        return float((steps**2).sum() / 12 * (gains * scales**2).sum()) + sum(each.noise(scales) for each in layers)

    # Scales come from half of the samples and ranges from all, so that the ranges have room for unseen peaks.
    tried = [_scales(peaks[::2].max(0), np.sqrt(gains), strength) for strength in _STRENGTHS]
    noises = list(map(noise, tried))
    is_worth_it = min(noises) * least_gain < noise(np.ones_like(gains))
    return tried[noises.index(min(noises))].astype(np.float32) if is_worth_it else None


def _scales(peaks: Array, weights: Array, strength: float) -> Array:
    effects = peaks * weights
    if not (is_live := effects > 0).any():
        return np.ones_like(peaks)
    least = _FAINTEST * np.median(effects[is_live])
    weights = np.where(weights > 0, weights, least / np.where(peaks > 0, peaks, np.median(peaks[is_live])))
    scales = np.maximum(peaks, least / weights) ** strength / weights ** (1 - strength)
    return np.asarray(scales / np.exp(np.log(scales).mean()))
