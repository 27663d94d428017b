"""From a journal's samples to a predictor."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import Z90, Estimate, estimate_known
from edgemeter.predictor.features import Array
from edgemeter.predictor.file import PredictorFile
from edgemeter.records.evaluation import Comparison, score
from edgemeter.records.measurement import now
from edgemeter.training.drift import DriftCorrector, Steady
from edgemeter.training.fit.correction import Boosting, cost_models_of
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.holdout import UNKNOWN_SIGMA
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.journal import Header, Sample

_MIN_SIGMA = 0.06  # real models differ from generated ones in ways that no generated one shows
_NETWORK_WEIGHT = 4.0  # whole networks are what users predict, and their timings average more noise out
_FEW_PROBES = 600
_ENOUGH_QUIET = 15  # with fewer quiet networks, the disturbed ones are scored too


def probe_dataset(samples: Sequence[Sample], corrector: DriftCorrector) -> Dataset:
    """With the device's drift taken out."""
    ms, sample_weight = np.array([corrector.steady(sample)[:2] for sample in samples]).T
    weights = [_NETWORK_WEIGHT if sample.whole else 1 for sample in samples]
    return Dataset([Kernels.of(sample.kernels) for sample in samples], ms, sample_weight * weights)


def fit_journal(
    header: Header, samples: Sequence[Sample], model_format: str, notes: Sequence[str] = ()
) -> PredictorFile:
    """Networks that are held out set the interval's width; others, also held out, give the validation."""
    corrector = DriftCorrector(samples)
    data = probe_dataset([sample for sample in samples if sample.use == "train"], corrector)
    base = PredictorFile(
        date=now(),
        setup=header.setup,
        model_format=model_format,
        yardstick_ms=corrector.reference_ms,
        rules=header.rules,
        spread=0.0,
        kinds={},
    )
    stored, kernel_ms = cost_models_of(data, fit(data, load_prior("probes", data.members)), Boosting(), base)
    warnings = [*stored.notes, *notes]
    if len(data.ms) < _FEW_PROBES:
        warnings.append(f"only {len(data.ms)} probes fitted in the budget, so predictions can be far off; give it more")
    models = {key: replace(stored.kinds[key], spread=sigma) for key, sigma in _sigmas(data, kernel_ms).items()}
    stored = replace(stored, kinds=models, notes=())
    cost_models = CostModels(stored)

    def held_out(use: str) -> list[tuple[Sample, Steady, Estimate]]:
        timed = [(sample, corrector.steady(sample)) for sample in samples if sample.use == use]
        quiet = [each for each in timed if each[1].noise is None]
        chosen = quiet if len(quiet) >= _ENOUGH_QUIET else timed
        return [(sample, steady, estimate_known(cost_models, sample.kernels)) for sample, steady in chosen]

    sigma = _model_sigma([(steady, found) for _, steady, found in held_out("interval")])
    checks = held_out("validate")
    rows = [
        Comparison(f"{sample.arm}/{sample.seed}", steady.ms, found.total_ms, *found.interval(sigma))
        for sample, steady, found in checks
    ]
    if disturbed := sum(steady.noise is not None for _, steady, _ in checks):
        warnings.append(
            f"the device was noisy: {disturbed} of the {len(checks)} validation networks were never timed "
            "undisturbed, so the figures include that noise; a build on a quieter device is more accurate"
        )
    validation = replace(score(rows), models=(), warnings=tuple(warnings)) if rows else None
    return replace(stored, spread=sigma, validation=validation)


def _sigmas(data: Dataset, kernel_ms: Array) -> dict[str, float]:
    """Each kernel key's typical error, from the probes that it dominates. It is larger where those are few."""
    totals = data.totals(kernel_ms)
    squared = np.minimum(np.log(totals / data.ms) ** 2, 0.5)
    sigmas = {}
    for key, members in data.members.items():
        weight = data.sample_weight * (np.bincount(data.probe[members], kernel_ms[members], len(totals)) / totals) ** 2
        sigmas[key] = round(math.sqrt((weight @ squared + 2 * UNKNOWN_SIGMA**2) / (weight.sum() + 2)), 4)
    return sigmas


def _model_sigma(checks: list[tuple[Steady, Estimate]]) -> float:
    """The least sigma that, with each network's own and its timing's, puts 90% of them inside their interval."""
    if len(checks) < 5:
        return UNKNOWN_SIGMA
    needed = [
        (math.log(found.total_ms / steady.ms) / Z90) ** 2 - found.sigma**2 - (steady.noise or 0) ** 2
        for steady, found in checks
    ]
    return round(math.sqrt(max(float(np.percentile(needed, 90)), _MIN_SIGMA**2)), 4)
