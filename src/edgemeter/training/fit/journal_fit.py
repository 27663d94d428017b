"""From a journal's samples to a predictor."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import Z90, Estimate, estimate_known
from edgemeter.predictor.features import RANGED, TRAITS, Array
from edgemeter.predictor.file import CostModel, PredictorFile
from edgemeter.records.evaluation import Comparison, score
from edgemeter.records.measurement import now
from edgemeter.training.drift import DriftCorrector, Steady
from edgemeter.training.fit.additive import fit_additive
from edgemeter.training.fit.correction import DEPTH, Boosting, correct
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.holdout import UNKNOWN_SPREAD
from edgemeter.training.journal import Header, Sample

_MIN_SPREAD = 0.06  # real models differ from generated ones in ways that no generated one shows
_NETWORK_WEIGHT = 4.0  # whole networks are what users predict, and their timings average more noise out
_MIN_CALL_MS = 2e-5  # a kernel that runs at all costs a function call
_PROOF_OF_NO_COST = 30
_FEW_PROBES = 600
_ENOUGH_QUIET = 15  # with fewer quiet networks, the disturbed ones are scored too


def probe_dataset(samples: Sequence[Sample], corrector: DriftCorrector) -> Dataset:
    """With the device's drift taken out."""
    ms, sample_weight = np.array([corrector.steady(sample)[:2] for sample in samples]).T
    weights = [_NETWORK_WEIGHT if sample.whole else 1 for sample in samples]
    return Dataset([Kernels.of(sample.kernels) for sample in samples], ms, sample_weight * weights)


def fit(header: Header, samples: Sequence[Sample], model_format: str, doubts: Sequence[str] = ()) -> PredictorFile:
    """Networks that are held out set the interval's width; others, also held out, give the validation."""
    corrector = DriftCorrector(samples)
    data = probe_dataset([sample for sample in samples if sample.use == "train"], corrector)
    coefficients, kernel_ms = fit_additive(data)
    forest, kernel_ms = correct(data, kernel_ms, Boosting())
    warnings = [*forest.warnings, *doubts]
    if len(data.ms) < _FEW_PROBES:
        warnings.append(f"only {len(data.ms)} probes fitted in the budget, so predictions can be far off; give it more")
    kinds = {
        kind: CostModel(
            samples=len(members),
            spread=round(spread, 4),
            coefficients=coefficients[kind] | {"calls": max(coefficients[kind].get("calls", 0), _MIN_CALL_MS)},
            limits=dict(zip(RANGED, data.features(members).matrix(RANGED).max(axis=1).tolist(), strict=True)),
            trees=tuple(forest.roots.get(kind, ())),
        )
        for (kind, members), spread in zip(data.kinds.items(), _spreads(data, kernel_ms), strict=True)
        # A few probes that never showed a kind's cost don't prove it free: a like kind's is the better guess.
        if coefficients[kind] or len(members) >= _PROOF_OF_NO_COST
    }
    stored = PredictorFile(
        date=now(),
        setup=header.setup,
        model_format=model_format,
        yardstick_ms=corrector.reference_ms,
        rules=header.rules,
        spread=0.0,
        kinds=kinds,
        tree_features=TRAITS,
        tree_depth=DEPTH,
        tree_nodes=forest.to_bytes(),
    )
    cost_models = CostModels(stored)

    def held_out(use: str) -> list[tuple[Sample, Steady, Estimate]]:
        timed = [(sample, corrector.steady(sample)) for sample in samples if sample.use == use]
        quiet = [each for each in timed if each[1].noise is None]
        chosen = quiet if len(quiet) >= _ENOUGH_QUIET else timed
        return [(sample, steady, estimate_known(cost_models, sample.kernels)) for sample, steady in chosen]

    spread = _model_spread([(steady, found) for _, steady, found in held_out("interval")])
    checks = held_out("validate")
    rows = [
        Comparison(f"{sample.arm}/{sample.seed}", steady.ms, found.total_ms, *found.interval(spread))
        for sample, steady, found in checks
    ]
    if disturbed := sum(steady.noise is not None for _, steady, _ in checks):
        warnings.append(
            f"the device was noisy: {disturbed} of the {len(checks)} validation networks were never timed "
            "undisturbed, so the figures include that noise; a build on a quieter device is more accurate"
        )
    validation = msgspec.structs.replace(score(rows), models=(), warnings=tuple(warnings)) if rows else None
    return msgspec.structs.replace(stored, spread=spread, validation=validation)


def _spreads(data: Dataset, kernel_ms: Array) -> list[float]:
    """Each kind's typical error, from the probes that it dominates, doubted where those are few."""
    totals = data.totals(kernel_ms)
    squared = np.minimum(np.log(totals / data.ms) ** 2, 0.5)
    spreads = []
    for members in data.kinds.values():
        weight = data.sample_weight * (np.bincount(data.probe[members], kernel_ms[members], len(totals)) / totals) ** 2
        spreads.append(math.sqrt((weight @ squared + 2 * UNKNOWN_SPREAD**2) / (weight.sum() + 2)))
    return spreads


def _model_spread(checks: list[tuple[Steady, Estimate]]) -> float:
    """The least spread that, with each network's own and its timing's, puts 90% of them inside their interval."""
    if len(checks) < 5:
        return UNKNOWN_SPREAD
    needed = [
        (math.log(found.total_ms / steady.ms) / Z90) ** 2 - found.spread**2 - (steady.noise or 0) ** 2
        for steady, found in checks
    ]
    return round(math.sqrt(max(float(np.percentile(needed, 90)), _MIN_SPREAD**2)), 4)
