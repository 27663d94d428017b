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
from edgemeter.records.runtimes import facts_named, facts_of, processor_of
from edgemeter.records.setup import Setup
from edgemeter.training.fit.holdout import Timed
from edgemeter.training.fit.prior import Prior, kin_prior, table_prior

LEARNED = Path(__file__).with_name("kin.json")  # the coefficients of each runtime on each kind of processor

_MOST_KIN, _LEAST_SHARE = 8, 0.02
_KIN_SIGMA = 0.08  # of a network's time on a device, around the scaled prediction for a device of its kind


def _kind(setup: Setup) -> dict[str, object]:
    """What a device shares with its kin, the weightiest first. None is unknown."""
    processor, facts = processor_of(setup), facts_of(setup)
    return {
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
    """A blend of the predictors whose times are most nearly in proportion to these, and each one's share of it."""
    for key, value in _kind(setup).items():
        alike = {
            name: each for name, each in catalogue.items() if value is not None and _kind(each.setup)[key] == value
        }
        catalogue = alike or catalogue
    models, rows = {name: CostModels(each) for name, each in catalogue.items()}, [e.kernels.rows() for e in timed]
    predicted = np.array([[estimate_known(model, row).total_ms for row in rows] for model in models.values()])
    ratios = np.log([network.ms for network in timed] / predicted)
    paces = np.median(ratios, axis=1)
    # Of kin that fit alike, as all do with one timing, the one with the nearest pace is the likeliest.
    misfit = np.log1p(((ratios - paces[:, None]) / _KIN_SIGMA) ** 2 / 4).sum(axis=1) * 2.5 + paces**2 / 2
    order = np.argsort(misfit)[:_MOST_KIN]
    shares = np.exp(misfit.min() - misfit[order])
    shares[shares < _LEAST_SHARE * shares.sum()] = 0
    kin = {
        list(models)[row]: (share / shares.sum(), paces[row]) for row, share in zip(order, shares, strict=True) if share
    }
    nearest, kinds = catalogue[next(iter(kin))], {}
    for key, model in nearest.kinds.items():
        blend, weight = defaultdict[str, float](float), 0.0
        for name, (share, pace) in kin.items():
            if match := models[name].match(key):
                weight += share
                for feature, value in catalogue[name].kinds[match.key].coefficients.items():
                    blend[feature] += share * value * np.exp(pace - paces[order[0]])
        kinds[key] = replace(model, coefficients={feature: float(value / weight) for feature, value in blend.items()})
    credit = " ".join(dict.fromkeys(catalogue[name].credit or "" for name in kin))
    return replace(nearest, kinds=kinds, credit=credit), {name: round(float(each[0]), 3) for name, each in kin.items()}
