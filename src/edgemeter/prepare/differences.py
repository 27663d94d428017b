"""How far an output of a rewritten model is from the original's, with each of its channels on its own scale."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_GAP = 8  # channels that are this much smaller than all the others have a scale of their own
_LONE_GAP = 1000  # the same, for one or two single values, which can be small by chance
_ROUNDING = 4e-7  # of float32 sums, as a share of the output's peak
_NOTHING = 1e-7  # a difference that is rounding too, in an output that is all but zero
_TIE = 0.02  # of a row's range: two classes this close may swap places
_MOST = 0.5


class Part(NamedTuple):
    """Elements of an output that come from one op."""

    mask: Array | None  # None: all of them
    is_probability: bool = False  # then its channels share one scale, however small some happen to be


class Difference(NamedTuple):
    scaled: float  # what the tolerance bounds
    largest: float
    how: str  # in words, after "differs"
    same_top_class: float | None = None


def difference(old: Sequence[Array], new: Sequence[Array], parts: Sequence[Part] = ()) -> Difference:
    """Of one output, over all the samples."""
    if any(a.shape != b.shape for a, b in zip(old, new, strict=True)):
        return Difference(math.inf, math.inf, "in its shape")
    if not is_real(old[0]):
        changed = sum(int(np.sum(_comparable(a) != _comparable(b))) for a, b in zip(old, new, strict=True))
        share = changed / max(sum(each.size for each in old), 1)
        return Difference(share, share, f"in {share:.0%} of its elements")
    found = []
    for shape in dict.fromkeys(each.shape for each in old):
        before, after = (_stacked([each for each in side if each.shape == shape]) for side in (old, new))
        fitting = [part for part in parts if part.mask is None or part.mask.shape == shape]
        found.append(_of_stacks(before, after, fitting or [Part(None)]))
    return max(found, key=lambda each: each.scaled)._replace(largest=max(each.largest for each in found))


def is_real(array: Array) -> bool:
    return array.dtype.kind not in "biuOSU"


def is_blank(array: Array) -> bool:
    """Whether it is empty, or so near zero that losing all of it would pass for rounding."""
    return not array.size or (is_real(array) and bool(np.abs(array).max() <= _NOTHING))


def _comparable(array: Array) -> Array:
    if array.dtype.kind in "OSU":
        return np.array([each.encode() if isinstance(each, str) else each for each in array.flat], object)
    return array.ravel()


def _stacked(arrays: list[Array]) -> Array:
    return np.stack(arrays).astype(np.complex128 if arrays[0].dtype.kind == "c" else np.float64)


def _of_stacks(old: Array, new: Array, parts: Sequence[Part]) -> Difference:
    """The first axis counts the samples."""
    with np.errstate(invalid="ignore"):
        gaps = np.where((old == new) | (np.isnan(old) & np.isnan(new)), 0, np.abs(old - new))
    if not np.isfinite(gaps).all():
        return Difference(math.inf, math.inf, "in its NaNs or infinities")
    sizes = np.where(np.isfinite(old), np.abs(old), 0)
    largest, peak = float(gaps.max(initial=0)), float(sizes.max(initial=0))
    scaled, how = 0.0, "by 0"
    for group, where in (each for part in parts for each in _groups(old, sizes, part)) if largest else ():
        gap, scale = (float(each.max(initial=0, where=group)) for each in (gaps, sizes))
        share = gap / (scale or peak or 1) if gap > max(_ROUNDING * peak, _NOTHING) else 0.0
        if share > scaled:
            scaled, how = share, f"by {gap:.3g}{where}, where its values reach {scale:.3g}"
    agreement = _agreement(old, new)
    if agreement is None:
        return Difference(scaled, largest, how)
    same, lost = agreement
    if lost > max(scaled, _MOST):
        scaled, how = lost, f"in its top class, which stays the same on only {same:.0%}"
    is_scores = class_axis(old) is not None or old[0].size == old.shape[-1]  # rows of a matrix may well be boxes
    return Difference(scaled, largest, how, same if is_scores else None)


def _groups(old: Array, sizes: Array, part: Part) -> Iterator[tuple[Array, str]]:
    """Masks of the elements that share a scale, and words for each: the whole part, then its small channels."""
    mask = np.ones(old.shape[1:], bool) if part.mask is None else part.mask
    yield mask, "" if part.mask is None else _extent(mask)
    if part.is_probability or class_axis(old) is not None:
        return
    for axis in (axis for axis, size in enumerate(mask.shape) if size > 1):
        others = tuple(each for each in range(old.ndim) if each != axis + 1)
        inside = np.broadcast_to(mask, old.shape)
        counts, peaks = inside.sum(others), sizes.max(others, initial=0, where=inside)
        # A channel that is mostly zeros, as after a ReLU, is small because it is seldom on.
        active = np.flatnonzero(2 * (inside & (sizes > 0)).sum(others) > counts)
        values = np.where(np.isfinite(old), old.real, 0)
        ranges = values.max(others, initial=-np.inf, where=inside) - values.min(others, initial=np.inf, where=inside)
        order = active[np.argsort(peaks[active])]
        for end in np.flatnonzero(peaks[order[1:]] > _GAP * peaks[order[:-1]]) + 1:
            small, large = order[:end], order[end:]
            # One that is near zero by chance varies as much as the others do.
            varies_less = ranges[small].max() * _GAP < np.median(ranges[large])
            is_far = end > 2 or peaks[large[0]] > _LONE_GAP * peaks[small[-1]]
            if varies_less or is_far:
                chosen = np.isin(np.arange(mask.shape[axis]), small)
                group = mask & chosen.reshape([-1 if each == axis else 1 for each in range(mask.ndim)])
                yield group, _extent(group)


def _extent(mask: Array) -> str:
    """Such as ` in channels 4 to 83 of axis 1`."""
    for axis in range(mask.ndim):
        used = np.flatnonzero(mask.any(tuple(each for each in range(mask.ndim) if each != axis)))
        if 0 < len(used) < mask.shape[axis]:
            which = f"channel {used[0]}" if len(used) == 1 else f"channels {used[0]} to {used[-1]}"
            return f" in {which} of axis {axis}"
    return ""


def class_axis(stack: Array) -> int | None:
    """The axis along which the values are probabilities that add up to 1, if there is one."""
    if stack.dtype.kind == "c" or not stack.size or not stack.min() >= 0:
        return None
    axes = (axis for axis in range(stack.ndim - 1, 0, -1) if stack.shape[axis] > 1)
    return next((axis for axis in axes if np.allclose(stack.sum(axis), 1, atol=0.02)), None)


def _agreement(old: Array, new: Array) -> tuple[float, float] | None:
    """For rows of scores: the share whose top class is the same, and the share that lost it to a clearly lower one."""
    axis = class_axis(old)
    if axis is None and old.ndim > 1 and old.dtype.kind == "f" and old.size and old.shape[-1] > 1:
        axis = -1 if old.ndim <= 3 or old[0].size == old.shape[-1] else None
    if axis is None or not np.isfinite(old).all():
        return None
    top, chosen = old.max(axis, keepdims=True), np.take_along_axis(old, new.argmax(axis, keepdims=True), axis)
    tie = np.maximum(_TIE * np.ptp(old, axis, keepdims=True), 1e-4 * np.abs(top))
    return float(np.mean(old.argmax(axis) == new.argmax(axis))), float(np.mean(top - chosen > tie))
