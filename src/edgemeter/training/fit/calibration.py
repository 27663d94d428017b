"""Adapting a predictor to a few timings from another device, binary or clock."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from edgemeter.formats.catalog import is_for_language
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.features import Array
from edgemeter.predictor.file import Calibration, PredictorFile
from edgemeter.records.results.evaluation import Scored, Scores, score
from edgemeter.records.results.measurement import now
from edgemeter.records.setup import Setup
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.energy_fit import fit_energy
from edgemeter.training.fit.holdout import Timed, folds, sigma_of, validation
from edgemeter.training.fit.kinship import from_kin
from edgemeter.training.fit.prior import Prior, Term, costs_of, load_prior
from edgemeter.training.fit.solver import fit

MAX_MEASUREMENTS = 200

# Each freedom: how far groups of terms may move from the common factor, and the share of the time that terms
# start with which the source predictor may lack, such as a GPU's cost for each kernel.
FREEDOMS = {
    "one factor": (0.0, 0.0),
    "slight": (0.15, 0.01),
    "moderate": (0.5, 0.1),
    "wide": (1.0, 0.5),
    "free": (2.0, 3.0),
}

_ONE_FACTOR_BELOW = 5  # measurements
_KIN_SIGMA = 0.2
_WORTH_IT = 0.5  # standard errors, that more freedom must gain


def _as_source_sees(timed: Sequence[Timed], cost_models: CostModels) -> Dataset:
    """With each kernel under the key of the cost model that estimates it, and scaled by that one's trees."""
    data, matched = Dataset([network.kernels for network in timed], [each.ms for each in timed]), defaultdict(list)
    for key, members in data.members.items():
        if match := cost_models.match(key):
            data.times[members] *= cost_models.correction(np.full(len(members), match.row), data.features(key))
            matched[match.key].append(members)
    data.members = {key: np.concatenate(parts) for key, parts in matched.items()}
    return data.on(cost_models.machine)


def _without_constants(feature: str) -> str:
    """Terms that differ only in a tile, or in the size of a cache, draw on the same resource."""
    return re.sub(r",[^)]*|(?<=\()\w\b|(?<=\()[0-9]+", "", feature)


def _priors(stored: PredictorFile, data: Dataset) -> list[Prior]:
    """One for each freedom: the source's coefficients, and a share of the usual terms besides."""
    costs: dict[Term, float] = {}
    usual = ("roofline",) if is_for_language(stored.model_format) else ()
    for key, model in stored.kinds.items():
        known = {
            name: term
            for each in (("simulated",), ("probes",), ("roofline",), ("decoder",), ("npu",), ("lean", "cudnn"), ())
            for term in costs_of(key, each)
            for name in (_without_constants(term.feature), term.feature)
        }
        for name, value in model.coefficients.items():
            like = known.get(name) or known.get(_without_constants(name)) or known["calls"]._replace(resource=name)
            costs[like._replace(feature=name)] = value
        costs |= {term._replace(is_added=True): cost for term, cost in costs_of(key, usual).items()}
    design, values = data.design(tuple(costs)), np.array(list(costs.values()))
    is_added, base = np.array([term.is_added for term in costs]), load_prior("calibration", ())
    unit = np.median(design @ (values * ~is_added) / (design @ (values * is_added)))
    return [
        replace(
            base,
            costs=dict(zip(costs, values * np.where(is_added, share * unit, 1), strict=True)),
            effects=(tuple(each._replace(sigma=each.sigma * scale) for each in base.effects[0] if scale),),
        )
        for scale, share in FREEDOMS.values()
    ]


_SORTED_PRECISIONS = {"float32": "float", "int8": "int8", "uint8": "int8", "qdq": "int8"}
_SORTED_OPS = {Op.CONV: "convolutions", Op.DEPTHWISE_CONV: "depthwise convolutions", Op.MATMUL: "attention"}


def calibrate_stored(source: str, stored: PredictorFile, timed: Sequence[Timed], setup: Setup) -> PredictorFile:
    """The freedom is chosen by cross-validation, and each network is judged by the choice that the others make."""
    cost_models = CostModels(stored)
    data = _as_source_sees(timed, cost_models)
    splits = list(folds(timed, 10))
    names = list(FREEDOMS)[: 1 if len(splits) < _ONE_FACTOR_BELOW else None]
    priors = _priors(stored, data)[: len(names)]
    predicted = np.zeros((len(names), len(timed)))
    for train, test in splits:
        for row, prior in zip(predicted, priors, strict=True):
            row[test] = fit(data.only(train), prior).ms[test]
    chosen, found, errors = 0, None, np.zeros(0)
    if splits:
        misses = np.abs(np.log(predicted / data.ms))
        chosen, held_out = _choose(misses), np.zeros(len(timed))
        for train, test in splits:
            held_out[test] = predicted[_choose(misses[:, train]), test]
        found, errors = validation(timed, held_out), np.log(held_out / data.ms)
    coefficients = fit(data, priors[chosen]).coefficients
    samples = _samples(stored, timed)
    before, factor = _before(stored, cost_models, timed)
    return replace(
        stored,
        date=now(),
        setup=setup,
        seconds=None,
        yardstick_ms=None,
        memory_yardstick_ms=None,
        notes=(),
        caveat=None,
        energy=fit_energy(timed),
        scalings=(),
        memory=stored.memory if setup.runtime == stored.setup.runtime else None,
        kinds={
            key: replace(model, coefficients=coefficients[key], samples=samples[key])
            for key, model in stored.kinds.items()
        },
        spread=max(sigma_of(errors), stored.spread),
        validation=found,
        calibration=Calibration(
            source=source,
            count=len(timed),
            freedom=names[chosen],
            factor=factor,
            before=before,
            never_seen=_never_seen(stored, timed),
        ),
    )


def _never_seen(stored: PredictorFile, timed: Sequence[Timed]) -> tuple[str, ...]:
    """The sorts of layer with most of a model's arithmetic that the source prices, and that no timing had."""
    seen = {_sort_of(key) for network in timed for key in network.kernels.keys}
    return tuple(sorted(filter(None, {_sort_of(key) for key in stored.kinds} - seen)))


def _sort_of(key: KernelKey) -> str | None:
    precision = _SORTED_PRECISIONS.get(key.precision)
    layers = _SORTED_OPS.get(key.op)
    return f"{precision} {layers}" if precision and layers else None


def _samples(stored: PredictorFile, timed: Sequence[Timed]) -> dict[KernelKey, int]:
    """How often each kind has been timed. How one precision compares with another is the device's own.

    So the source's timings count only for a precision that the new ones have too.
    """
    counts = Counter(key for network in timed for key in network.kernels.keys)
    known = {key.precision for key in stored.kinds if key.op.family in WEIGHTED_FAMILIES}
    seen = {key.precision for key in counts if key.op.family in WEIGHTED_FAMILIES}
    if stored.model_format == ANY_FORMAT and "uint8" in seen:
        seen.add("int8")
    between = {key.precision for key in counts}  # with only its weights quantized, a model has float layers

    def carries_over(key: KernelKey) -> bool:
        is_seen = key.precision in seen or (key.op.family not in WEIGHTED_FAMILIES and key.precision in between)
        return is_seen or key.precision not in known

    return {key: model.samples * carries_over(key) + counts[key] for key, model in stored.kinds.items()}


def calibrate_from_kin(catalogue: dict[str, PredictorFile], timed: Sequence[Timed], setup: Setup) -> PredictorFile:
    """The kin are chosen on all the timings, which flatters the validation, so the interval is wider than that says."""
    blend, kin = from_kin(catalogue, timed, setup)
    found = calibrate_stored(next(iter(kin)), blend, timed, setup)
    assert found.calibration
    spread = round(math.hypot(found.spread, _KIN_SIGMA / len(timed) ** 0.5), 4)
    return replace(found, spread=spread, calibration=replace(found.calibration, kin=kin))


def _choose(misses: Array) -> int:
    """The least freedom that does not do clearly worse than the best."""
    losses = misses - misses[misses.mean(axis=1).argmin()]
    return int(np.argmax(losses.mean(axis=1) <= _WORTH_IT * losses.std(axis=1) / misses.shape[1] ** 0.5))


def _before(stored: PredictorFile, cost_models: CostModels, timed: Sequence[Timed]) -> tuple[Scores, float]:
    """How the source does on these timings, and their median ratio to its predictions."""
    rows = []
    for network in timed:
        found = estimate_known(cost_models, network.kernels.rows())
        rows.append(Scored(network.name, network.ms, found.total_ms, *found.interval(stored.spread)))
    scores = score(rows)
    return scores.raw or scores, float(np.median([row.measured_ms / row.latency_ms for row in rows]))
