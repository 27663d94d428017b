"""Running a rewritten model on the samples that its original ran on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from edgemeter.prepare.differences import Array as Array
from edgemeter.prepare.differences import Part, difference, is_blank
from edgemeter.records.errors import EdgemeterError, RunError, UsageError
from edgemeter.records.results.preparation import Check

Sample = list[Array]  # a value for each input, or for each output
Run = Callable[[Sample], Sample]  # raises RunError

# Default tolerances. A channel that has become all zeros differs by 1.
EXACT, CONVERTED, HALF_PRECISION, EIGHT_BITS = 1e-5, 1e-3, 0.05, 0.5
NOT_LOST = 0.95  # where agreement is the test, and this only stops an output that is lost altogether
MAX_CHECKED = 16  # samples

_NOTICEABLE = 0.25  # of a channel's own scale


class FailedCheck(EdgemeterError):
    """The result differs too much from the original, or does not run."""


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


def take_reference(
    model: str, outputs: list[str], samples: Sequence[Sample], run: Run, most: int = MAX_CHECKED
) -> Reference:
    count = min(len(samples), most)
    kept = [samples[index * len(samples) // count] for index in range(count)]
    try:
        return Reference(model, outputs, kept, [run(sample) for sample in kept])
    except RunError as error:
        return Reference(model, outputs, obstacle=f"the original did not run ({error.cause})")


def unloadable(model: str, outputs: list[str], error: RunError) -> Reference:
    return Reference(model, outputs, obstacle=f"the original did not load ({error.cause})", loads=False)


def is_repeated(reference: Reference, run: Run) -> bool:
    """Whether the first sample gives the same outputs again, as it does in a model with no state and no chance."""
    pairs = zip(reference.results[0], run(reference.samples[0]), strict=True)
    return all(difference([old], [new]).scaled <= EXACT for old, new in pairs)


def compare(
    reference: Reference,
    run: Run,
    runtime: str,
    tolerance: float,
    warnings: list[str],
    parts: Sequence[Sequence[Part]] = (),
    keep: list[Sample] | None = None,
) -> Check:
    """Raises FailedCheck unless the result runs and stays within the tolerance.

    `parts` has those of each output. The result's outputs are added to `keep`.
    """
    if reference.obstacle:
        return unchecked(reference.obstacle, tolerance, warnings)
    try:
        results = [run(sample) for sample in reference.samples]
    except RunError as error:
        raise broken(reference, error) from error
    if keep is not None:
        keep += results
    found = [
        difference([old[index] for old in reference.results], [new[index] for new in results], own)
        for index, (_, own) in enumerate(zip_longest(reference.outputs, parts, fillvalue=()))
    ]
    name, worst = max(zip(reference.outputs, found, strict=True), key=lambda pair: (pair[1].scaled, pair[1].largest))
    if worst.scaled > tolerance:
        figure = f": {worst.scaled:.3g} of its scale" if math.isfinite(worst.scaled) and worst.how[:2] == "by" else ""
        cause = f"output {name} of the result differs {worst.how}{figure}, past the tolerance of {tolerance:g}"
        raise FailedCheck(reference.model, cause, "Nothing was written; try other options, or another format")
    if worst.scaled > _NOTICEABLE:
        warnings.append(f"output {name} differs {worst.how}; check the result's accuracy on real data")
    if all(is_blank(each) for result in reference.results for each in result):
        warnings.append("every output was empty or zero on the inputs tried, so the check shows little; give --data")
    return Check(
        tolerance=tolerance,
        runtime=runtime,
        samples=len(results),
        max_difference=(largest := max(each.largest for each in found)),
        scaled_difference=worst.scaled,
        worst_output=name if largest else None,
        same_top_class=min((each.same_top_class for each in found if each.same_top_class is not None), default=None),
    )


def unchecked(obstacle: str, tolerance: float, warnings: list[str]) -> Check:
    warnings.insert(0, f"the result was not checked: {obstacle}")
    return Check(tolerance=tolerance, obstacle=obstacle)


def broken(reference: Reference, error: EdgemeterError) -> FailedCheck:
    cause = f"the result does not run ({error.cause})"
    return FailedCheck(reference.model, cause, "Nothing was written; try other options, or leave that part out")
