"""From a journal's samples to a predictor."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import median

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgemeter.formats.catalog import is_for_language
from edgemeter.graph.ops import Op
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.features import Array
from edgemeter.predictor.file import PredictorFile
from edgemeter.records.results.measurement import now
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.correction import Boosting, cost_models_of
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.holdout import UNKNOWN_SIGMA
from edgemeter.training.fit.intervals import Networks
from edgemeter.training.fit.machine_fit import fit_machine
from edgemeter.training.fit.memory_fit import fit_memory
from edgemeter.training.fit.prior import Coefficients, Prior, load_prior
from edgemeter.training.fit.recorded import recorded_costs, recorded_prior
from edgemeter.training.fit.solver import Fit, fit
from edgemeter.training.journal import NO_YARDSTICK, Header, Sample

# Whole networks are what users predict, and the larger are the more like theirs. This is the weight for each 30
# yardsticks of a network's time, and its limits.
_NETWORK_WEIGHT, _NETWORK_WEIGHTS = 4.0, (2.0, 12.0)
# A probe with less weight than this was well disturbed. Where it is slower than the fit, that is likely the noise.
_CALM_WEIGHT, _SLOW_POWER = 0.4, 3
_FEW_PROBES, _FEW_DECODERS = 600, 100
_MANY_PROBES = 4000  # with fewer, the prior counts for more
_SHORT_BUILD_SPREAD = 0.11  # at least, with fewer: its networks are too few and small to show how real ones miss
_PROBES_FOR_TREES = 1000  # with fewer, trees learn more of the noise than of the device
_LEARNING_RATE = 0.07  # trees that fit the probes more closely predict real models worse
# The fits that only set the interval's width are quick ones.
_QUICK_LAYERS, _QUICK_STEPS, _QUICK_ROUNDS = 4000, 12, 30


def probe_dataset(samples: Sequence[Sample], corrector: DriftCorrector) -> Dataset:
    """With the device's drift taken out. The validation's networks have no weight."""
    ms, sample_weight = np.array([corrector.steady(sample)[:2] for sample in samples]).T
    is_whole = np.array([sample.whole for sample in samples])
    by_size = np.clip(_NETWORK_WEIGHT * ms / (30 * corrector.reference_ms), *_NETWORK_WEIGHTS)
    weights = np.where(is_whole & ~is_whole.all(), by_size, 1) * [sample.use != "validate" for sample in samples]
    data = Dataset([Kernels.of(sample.kernels) for sample in samples], ms, sample_weight * weights)
    data.slow_reach = np.minimum(sample_weight / _CALM_WEIGHT, 1) ** _SLOW_POWER
    return data


def surveyed(probes: Sequence[Sample], corrector: DriftCorrector) -> Dataset:
    """The probes, on the Machine that they show."""
    data = probe_dataset(probes, corrector)
    return data.on(fit_machine(data, np.array([not sample.whole for sample in probes])))


def probe_prior(data: Dataset, recorded: Coefficients) -> Prior:
    usual = load_prior("probes" if len(data.ms) >= _MANY_PROBES else "few_probes", data.members)
    return recorded_prior(usual, recorded, data.machine)


def fit_costs(samples: Sequence[Sample]) -> tuple[Dataset, Fit]:
    """The additive part alone, from this build and no recording."""
    data = surveyed([sample for sample in samples if sample.is_probe], DriftCorrector(samples))
    return data, fit(data, probe_prior(data, {}))


def fit_journal(
    header: Header,
    samples: Sequence[Sample],
    model_format: str,
    notes: Sequence[str] = (),
    recorded: Coefficients | None = None,
) -> PredictorFile:
    """`recorded` stands in for what the package's recordings taught."""
    corrector, probes = DriftCorrector(samples), [sample for sample in samples if sample.is_probe]
    is_language = is_for_language(model_format)
    if is_language:
        data = probe_dataset(probes, corrector)
        prior = load_prior("decoders", data.members)
    else:
        data = surveyed(probes, corrector)
        prior = probe_prior(data, recorded_costs(header.setup.runtime) if recorded is None else recorded)
    gauged = [sample.memory_yardstick_ms for sample in samples if sample.memory_yardstick_ms]
    base = PredictorFile(
        date=now(),
        setup=header.setup,
        model_format=model_format,
        yardstick_ms=None if corrector.reference_ms == NO_YARDSTICK else corrector.reference_ms,
        memory_yardstick_ms=median(gauged) if gauged else None,
        rules=header.rules,
        spread=0.0,
        machine=None if is_language else data.machine,
        kinds={},
    )
    stored, kernel_ms = cost_models_of(data, fit(data, prior), _boosting(data), base)
    warnings = [*stored.notes, *notes]
    is_hasty = len(probes) < (_FEW_DECODERS if is_language else _FEW_PROBES)
    haste = f"its build timed only {len(probes)} test models, so predictions can be far off; build with --budget 10m"
    models = {key: replace(stored.kinds[key], spread=sigma) for key, sigma in _sigmas(data, kernel_ms).items()}
    if is_language:  # every real model is larger than the probes, and costs as much more as it is
        models = {key: each if key.op is Op.MATMUL else replace(each, limits={}) for key, each in models.items()}
    memory = fit_memory([sample.memory for sample in samples if sample.memory], header.setup.runtime)
    stored = replace(stored, kinds=models, notes=(haste,) * is_hasty, memory=memory)
    cost_models = CostModels(stored)
    networks = Networks(probes, corrector, cost_models)
    spread = networks.spread(partial(_quick_fit, probes, data, prior, base))
    if len(probes) < _MANY_PROBES and not is_language:
        spread = max(spread, _SHORT_BUILD_SPREAD)
    return replace(stored, spread=spread, validation=networks.validation(data.totals(kernel_ms), spread, warnings))


def _boosting(data: Dataset, rounds: int = Boosting().max_rounds) -> Boosting:
    """Fewer rounds take longer steps, so that they correct as much in all."""
    return Boosting(
        max_rounds=rounds if len(data.ms) >= _PROBES_FOR_TREES else 0,
        settings={"learning_rate": _LEARNING_RATE * Boosting().max_rounds / rounds},
    )


def _quick_fit(
    probes: Sequence[Sample], data: Dataset, prior: Prior, base: PredictorFile, rows: NDArray[np.intp]
) -> Array:
    """Every probe's time, from the networks in these rows and a sample of the single layers."""
    is_whole = np.array([probes[row].whole for row in rows])
    layers = np.random.default_rng(0).permutation(rows[~is_whole])[:_QUICK_LAYERS]
    part = data.only(np.concatenate([rows[is_whole], layers]))
    found = fit(part, prior, _QUICK_STEPS)
    return data.totals(cost_models_of(part, found, _boosting(data, _QUICK_ROUNDS), base)[1])


def _sigmas(data: Dataset, kernel_ms: Array) -> dict[KernelKey, float]:
    """Each kernel key's typical error, from the probes that it dominates. It is larger where those are few."""
    totals = data.totals(kernel_ms)
    squared = np.minimum(np.log(totals / data.ms) ** 2, 0.5)
    sigmas = {}
    for key, members in data.members.items():
        weight = data.sample_weight * (np.bincount(data.probe[members], kernel_ms[members], len(totals)) / totals) ** 2
        sigmas[key] = round(math.sqrt((weight @ squared + 2 * UNKNOWN_SIGMA**2) / (weight.sum() + 2)), 4)
    return sigmas
