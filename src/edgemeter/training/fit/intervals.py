"""A built predictor's interval and its validation, both from generated networks that the fit did not see.

The interval is cross-conformal. The fit is repeated without some families of networks, and predicts those that are
about as large as real models. The width is the least that leaves one in twenty below its interval, and the upper end
mirrors the lower. Noise only ever slows a probe, so on that side only the median error of a whole family counts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.features import Array
from edgemeter.records.results.evaluation import Z90, Evaluation, Scored, score
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.holdout import UNKNOWN_SIGMA
from edgemeter.training.journal import Sample

_FOLDS, _FOR_A_MEDIAN = 4, 5
_ENOUGH = 20  # networks, for a 95th percentile. With fewer that are quiet, or large, the others are scored too
_LARGE_YARDSTICKS = 30  # few real models take less time


def _rank(share: float, count: int) -> int:
    """Of the error that a new network's is at most, that share of the time."""
    return math.ceil(share * (count + 1))


class Networks:
    """The whole networks among `probes`, each by its row: its timing, and the sigma that its own kernels give it."""

    def __init__(self, probes: Sequence[Sample], corrector: DriftCorrector, cost_models: CostModels) -> None:
        self.probes, whole = probes, {row: each for row, each in enumerate(probes) if each.whole}
        self._large_ms = _LARGE_YARDSTICKS * corrector.reference_ms
        self.timings = {row: corrector.steady(each) for row, each in whole.items()}
        self.sigmas = {row: estimate_known(cost_models, each.kernels).sigma for row, each in whole.items()}

    def _scored(self, rows: list[int]) -> list[int]:
        for is_wanted in (lambda timing: timing.ms >= self._large_ms, lambda timing: timing.noise is None):
            wanted = [row for row in rows if is_wanted(self.timings[row])]
            rows = wanted if len(wanted) >= _ENOUGH else rows
        return rows

    def spread(self, predict: Callable[[NDArray[np.intp]], Array]) -> float:
        """Cross-conformal: the least sigma that, with each network's own, leaves one in twenty below its interval.

        `predict` gives every probe's time from a fit to the given rows. It never sees the family that it is judged
        on, since a user's model is of none of our families. The upper end mirrors the lower one: a probe's few runs
        are often slowed by chance, which a measurement's are not, so on that side only a family's median error counts.
        That rests on a few networks, so it is never wider than what leaves one in ten outside, on either side.
        """
        scored = self._scored([row for row in self.timings if self.probes[row].use != "validate"])
        if _rank(0.95, len(scored)) > len(scored):
            return UNKNOWN_SIGMA
        families, errors = sorted({self.probes[row].family for row in scored}), dict[int, float]()
        for left_out in filter(None, (families[fold::_FOLDS] for fold in range(_FOLDS))):
            ms = predict(np.flatnonzero([probe.family not in left_out for probe in self.probes]))
            judged = (row for row in scored if self.probes[row].family in left_out)
            errors |= {row: math.log(ms[row] / self.timings[row].ms) for row in judged}
        centre = median(errors.values())  # slowed probes pull it down, and choosing the quiet ones pushes it up
        errors = {row: error - centre for row, error in errors.items()}
        mirrored: dict[int, float] = {}
        for family in families:
            own = {row: error for row, error in errors.items() if self.probes[row].family == family}
            slow = -median(own.values()) if len(own) >= _FOR_A_MEDIAN else 0
            mirrored |= {row: max(error, slow, 0) for row, error in own.items()}
        return round(min(self._sigma_for(mirrored, 0.95), self._sigma_for(errors, 0.9), 10), 4)

    def _sigma_for(self, errors: Mapping[int, float], share: float) -> float:
        """The least that, with each network's own, reaches this share of the errors."""
        needed = sorted((error / Z90) ** 2 - self.sigmas[row] ** 2 for row, error in errors.items())
        return math.sqrt(max(needed[_rank(share, len(needed)) - 1], 0))

    def validation(self, ms: Array, spread: float, notes: Sequence[str]) -> Evaluation | None:
        """On the networks that were kept from the fit and from the interval."""
        scored, rows = self._scored([row for row in self.timings if self.probes[row].use == "validate"]), []
        for row in scored:
            probe, found, reach = self.probes[row], float(ms[row]), math.exp(Z90 * math.hypot(spread, self.sigmas[row]))
            rows.append(Scored(f"{probe.arm}/{probe.seed}", self.timings[row].ms, found, found / reach, found * reach))
        warnings = list(notes)
        if disturbed := sum(self.timings[row].noise is not None for row in scored):
            warnings.append(
                f"the device was noisy: {disturbed} of the {len(scored)} validation networks were never timed "
                "undisturbed, so the figures include that noise; a build on a quieter device is more accurate"
            )
        return replace(score(rows), models=(), warnings=tuple(warnings)) if rows else None
