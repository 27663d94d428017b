"""Running a rewritten model on the samples that its original ran on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemeter.records.errors import EdgemeterError, RunError, UsageError
from edgemeter.records.preparation import Check

Array = NDArray[Any]
Sample = list[Array]  # a value for each input, or for each output
Run = Callable[[Sample], Sample]  # raises RunError

# Default tolerances.
EXACT, CONVERTED, HALF_PRECISION, EIGHT_BITS = 1e-5, 1e-3, 0.05, 0.5
MAX_CHECKED = 16  # samples

_NOTICEABLE = 0.25  # of an output's own peak


@dataclass(slots=True)
class Reference:
    """What the original gave. If it could not be run, `obstacle` says why."""

    model: str
    outputs: list[str]
    samples: list[Sample] = field(default_factory=list)
    results: list[Sample] = field(default_factory=list)
    obstacle: str | None = None
    loads: bool = True  # whether its runtime at least accepts it


def tolerance_or(given: float | None, default: float) -> float:
    if given is not None and not given >= 0:
        raise UsageError("--tolerance", f"{given} is not a difference", "Use 0 or more, or inf")
    return default if given is None else given


def eight_bits(calibrated_on_noise: bool) -> float:
    """A trained model's answer to noise is unstable, so there only a gross fault shows."""
    return 2 * EIGHT_BITS if calibrated_on_noise else EIGHT_BITS


def take_reference(model: str, outputs: list[str], samples: Sequence[Sample], run: Run) -> Reference:
    kept = list(samples[:: math.ceil(len(samples) / MAX_CHECKED)])
    try:
        return Reference(model, outputs, kept, [run(sample) for sample in kept])
    except RunError as error:
        return Reference(model, outputs, obstacle=f"the original did not run ({error.cause})")


def unloadable(model: str, outputs: list[str], error: RunError) -> Reference:
    return Reference(model, outputs, obstacle=f"the original did not load ({error.cause})", loads=False)


def compare(reference: Reference, run: Run, runtime: str, tolerance: float, warnings: list[str]) -> Check:
    """Raises unless the result runs and stays within the tolerance."""
    if reference.obstacle:
        return unchecked(reference.obstacle, tolerance, warnings)
    try:
        results = [run(sample) for sample in reference.samples]
    except RunError as error:
        raise broken(reference, error) from error
    rows = []
    for index, name in enumerate(reference.outputs):
        pairs = [(old[index], new[index]) for old, new in zip(reference.results, results, strict=True)]
        largest, peak = _difference(pairs), max(_peak(old) for old, _ in pairs)
        rows.append((largest / max(peak, 1), largest, name))
        if 0 < _NOTICEABLE * peak < largest and largest / max(peak, 1) <= tolerance:
            warnings.append(f"output {name} differs by {largest:.3g}, and its largest value is only {peak:.3g}")
    scaled, _, worst = max(rows, key=lambda row: row[0])
    largest = max(row[1] for row in rows)
    if scaled > tolerance:
        how = f"by {scaled:.3g}" if math.isfinite(scaled) else "in its shape or its NaNs"
        cause = f"output {worst} of the result differs {how}, past the tolerance of {tolerance:g}"
        raise EdgemeterError(
            reference.model, cause, "Nothing was written; raise --tolerance, up to inf, to accept that"
        )
    if not any(each.size for result in reference.results for each in result):
        warnings.append("every output was empty on the inputs tried, so the check shows little; give --data")
    return Check(
        tolerance=tolerance,
        runtime=runtime,
        samples=len(results),
        max_difference=largest,
        scaled_difference=scaled,
        worst_output=worst if largest else None,
        same_top_class=_same_top_class([each[0] for each in reference.results], [each[0] for each in results]),
    )


def unchecked(obstacle: str, tolerance: float, warnings: list[str]) -> Check:
    warnings.append(f"the result was not checked: {obstacle}")
    return Check(tolerance=tolerance, obstacle=obstacle)


def broken(reference: Reference, error: EdgemeterError) -> EdgemeterError:
    cause = f"the result does not run ({error.cause})"
    return EdgemeterError(reference.model, cause, "Nothing was written; try other options, or leave that part out")


def _is_real(array: Array) -> bool:
    return array.dtype.kind not in "biuOSU"


def _peak(array: Array) -> float:
    if not _is_real(array):
        return 0.0
    sizes = np.abs(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _difference(pairs: Sequence[tuple[Array, Array]]) -> float:
    """The largest, for real numbers. For labels, indices and strings, the share that changed."""
    if any(old.shape != new.shape for old, new in pairs):
        return math.inf
    if not _is_real(pairs[0][0]):
        changed = sum(int(np.sum(_comparable(old) != _comparable(new))) for old, new in pairs)
        return changed / max(sum(old.size for old, _ in pairs), 1)
    largest = 0.0
    for pair in pairs:
        old, new = (each.astype(np.complex128 if each.dtype.kind == "c" else np.float64) for each in pair)
        apart = (old != new) & ~(np.isnan(old) & np.isnan(new))
        with np.errstate(invalid="ignore"):
            gaps = np.abs(old[apart] - new[apart])
        largest = max(largest, float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)))
    return largest


def _comparable(array: Array) -> Array:
    if array.dtype.kind in "OSU":
        return np.array([each.encode() if isinstance(each, str) else each for each in array.flat], object)
    return array.ravel()


def _same_top_class(old: Sequence[Array], new: Sequence[Array]) -> float | None:
    rows = all(
        a.shape == b.shape and _is_real(a) and a.ndim and a.size == a.shape[-1] > 1
        for a, b in zip(old, new, strict=True)
    )
    return float(np.mean([a.argmax() == b.argmax() for a, b in zip(old, new, strict=True)])) if rows else None
