"""What the catalogue's devices say about a new one: a prior for a thin table, and a start for a calibration."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.file import PredictorFile
from edgemeter.records.runtimes import facts_named, facts_of, is_microcontroller, processor_of
from edgemeter.records.setup import Setup
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.prior import Prior, kin_prior, table_prior
from edgemeter.training.fit.simulated import core_named_in, core_predictor, simulated_for

LEARNED = Path(__file__).with_name("kin.json")  # the coefficients of each runtime on each kind of processor

_MOST_KIN, _LEAST_SHARE = 8, 0.02
_KIN_SIGMA = 0.08  # of a network's time on a device, around the scaled prediction for a device of its kind
_SAME_CORE = 2.0  # the logarithm of the odds that a predictor of the setup's own core has over another


def _kind(setup: Setup) -> dict[str, object]:
    """What a device shares with its kin, the weightiest first. None is unknown."""
    processor, facts = processor_of(setup), facts_of(setup)
    return {
        "is_microcontroller": is_microcontroller(setup),
        "processor": processor,
        "runtime": facts.family if facts else setup.runtime,
        "is_threaded": setup.threads > 1 if setup.threads and processor == "cpu" else None,
    }


def learned_prior(setup: Setup, keys: Iterable[KernelKey]) -> Prior | None:
    """None unless the catalogue has this runtime on this kind of processor. Its TFLite is older than LiteRT."""
    kind, groups = _kind(setup), msgspec.json.decode(LEARNED.read_bytes())
    name = f"{kind['runtime']} {kind['processor']}"
    if name not in groups or facts_named(setup.runtime).is_past_catalogue or setup.delegate == "xnnpack":
        return None
    return kin_prior(table_prior(name, keys), groups[name])


def from_kin(
    catalogue: dict[str, PredictorFile], timed: Sequence[Timed], setup: Setup
) -> tuple[PredictorFile, dict[str, float]]:
    """A blend of the predictors whose times are most nearly in proportion to these, and each one's share of it.

    The setup's simulated core is one of them. It also prices the kinds of kernel that none of the others timed.
    """
    for key, value in _kind(setup).items():
        alike = {
            name: each for name, each in catalogue.items() if value is not None and _kind(each.setup)[key] == value
        }
        catalogue = alike or catalogue
    rules = next(iter(catalogue.values())).rules
    cores = {name: core_predictor(name, setup, rules) for name in simulated_for(setup)}
    catalogue = catalogue | cores
    models = {name: CostModels(each) for name, each in catalogue.items()}
    same_core = [bool(cores) and core_named_in(each.setup) == core_named_in(setup) for each in catalogue.values()]
    shares, paces = _likeliest(models, timed, same_core)
    core = next((name for name in paces if name in cores), None)
    nearest = next(iter(shares))
    kinds = {}
    for key, model in ((catalogue[core].kinds if core else {}) | catalogue[nearest].kinds).items():
        own = shares
        if core and key in models[core].timed_keys and not any(key in models[name].timed_keys for name in shares):
            own, model = {core: 1.0}, catalogue[core].kinds[key]
        matched = {name: match.key for name in own if (match := models[name].match(key))}
        blend, weight = defaultdict[str, float](float), sum(own[name] for name in matched)
        for name, stand_in in matched.items():
            factor = own[name] / weight * paces[name] / paces[nearest]
            for feature, value in catalogue[name].kinds[stand_in].coefficients.items():
                blend[feature] += factor * value
        kinds[key] = replace(model, coefficients=dict(blend))
    credit = " ".join(dict.fromkeys(filter(None, (catalogue[name].credit for name in shares)))) or None
    return replace(catalogue[nearest], kinds=kinds, credit=credit), {
        name: round(each, 3) for name, each in shares.items()
    }


def _likeliest(
    models: dict[str, CostModels], timed: Sequence[Timed], same_core: Sequence[bool]
) -> tuple[dict[str, float], dict[str, float]]:
    """The shares of a few, and for every one the timings over its predictions. In both, the likeliest come first."""
    rows = [network.kernels.rows() for network in timed]
    predicted = np.array([[estimate_known(model, row).total_ms for row in rows] for model in models.values()])
    ratios = np.log([network.ms for network in timed] / predicted)
    paces = np.median(ratios, axis=1)
    # Of kin that fit alike, as all do with one timing, the one with the nearest pace is the likeliest.
    misfit = np.log1p(((ratios - paces[:, None]) / _KIN_SIGMA) ** 2 / 4).sum(axis=1) * 2.5 + paces**2 / 2
    misfit -= _SAME_CORE * np.array(same_core)
    order = np.argsort(misfit)[:_MOST_KIN]
    odds = np.exp(misfit.min() - misfit[order])
    odds[odds < _LEAST_SHARE * odds.sum()] = 0
    names = list(models)
    shares = {names[row]: float(each / odds.sum()) for row, each in zip(order, odds, strict=True) if each}
    return shares, {names[row]: float(np.exp(paces[row])) for row in np.argsort(misfit)}
