"""Adapting a predictor to a few timings from another device, binary or clock."""

from collections.abc import Sequence

import msgspec
import numpy as np

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.features import Array
from edgemeter.predictor.file import Calibration, CostModel, PredictorFile
from edgemeter.records.evaluation import Comparison, Scores, score
from edgemeter.records.measurement import now
from edgemeter.records.setup import Setup
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.holdout import Timed, folds, spread_of, validation
from edgemeter.training.fit.priors import terms_of, work_class
from edgemeter.training.fit.shrinkage import Effect, Prior, prior_over, solve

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
_WORTH_IT = 0.5  # standard errors, that more freedom must gain

Column = tuple[str, bool, str, bool]  # class of work, whether it is float, feature, whether the term is new


def _column(kind: str, feature: str, new: bool) -> Column:
    return work_class(kind), kind.split("/")[1] in ("float32", "any"), feature, new


class _Design:
    """The source predictor's time for each network, split into the columns that may be scaled."""

    def __init__(self, stored: PredictorFile, cost_models: CostModels, timed: Sequence[Timed]) -> None:
        data = Dataset([each.kernels for each in timed], [each.ms for each in timed])
        self.stored, self.ms = stored, data.ms
        self.new = {kind: terms_of(kind) for kind in stored.kinds}
        self.resources: dict[Column, str] = {}
        for kind, model in stored.kinds.items():
            known = {term.feature: term.resource for term in self.new[kind]}
            self.resources |= {_column(kind, name, False): known.get(name, name) for name in model.coefficients}
            self.resources |= {_column(kind, name, True): resource for name, resource in known.items()}
        self.columns = {column: i for i, column in enumerate(self.resources)}
        self.matrix = np.zeros((len(timed), len(self.columns)))
        for seen, members in data.kinds.items():
            if match := cost_models.match(seen):
                features, kind = data.features(members), match.kind
                correction = cost_models.correction(np.full(len(members), match.row), features)
                terms = [(name, value, False) for name, value in stored.kinds[kind].coefficients.items()]
                for name, value, new in terms + [(term.feature, term.cost, True) for term in self.new[kind]]:
                    column = self.columns[_column(kind, name, new)]
                    self.matrix[:, column] += data.sums(members, value * features[name] * correction)
        self.is_new = np.array([column[3] for column in self.columns])
        self.unit = float(np.median(self.matrix[:, ~self.is_new].sum(axis=1) / self.matrix[:, self.is_new].sum(axis=1)))

    def prior(self, freedom: str) -> Prior:
        spread, share = FREEDOMS[freedom]
        values = np.where(self.is_new, max(share, 1e-12) * self.unit, 1.0).tolist()
        groups = (
            ([column[:2] for column in self.columns], 0.5),
            (list(self.resources.values()), 1.0),
            ([column[3] for column in self.columns], 1.0),
            ([column[:3] for column in self.columns], 0.7),
        )
        return prior_over(values, *(Effect(keys, spread * weight, 0.3) for keys, weight in groups if spread))

    def scaled(self, factors: Array) -> dict[str, CostModel]:
        kinds = {}
        for kind, model in self.stored.kinds.items():
            found = {n: v * factors[self.columns[_column(kind, n, False)]] for n, v in model.coefficients.items()}
            for term in self.new[kind]:
                if (factor := factors[self.columns[_column(kind, term.feature, True)]]) > 1e-7 * self.unit:
                    found[term.feature] = found.get(term.feature, 0.0) + term.cost * factor
            rounded = {name: float(f"{min(value, 1e30):.6g}") for name, value in found.items()}
            kinds[kind] = msgspec.structs.replace(model, coefficients=rounded)
        return kinds


def calibrate_stored(source: str, stored: PredictorFile, timed: Sequence[Timed], setup: Setup) -> PredictorFile:
    """The freedom is chosen by cross-validation, and each network is judged by the choice that the others make."""
    cost_models = CostModels(stored)
    design = _Design(stored, cost_models, timed)
    splits = list(folds(timed, 10))
    names = list(FREEDOMS)[: 1 if len(splits) < _ONE_FACTOR_BELOW else None]
    priors = [design.prior(name) for name in names]
    predicted = np.zeros((len(names), len(timed)))
    for train, test in splits:
        for row, prior in zip(predicted, priors, strict=True):
            row[test] = design.matrix[test] @ solve(design.matrix[train], design.ms[train], prior)
    chosen, found, errors = 0, None, np.zeros(0)
    if splits:
        misses = np.abs(np.log(predicted / design.ms))
        chosen, held_out = _choose(misses), np.zeros(len(timed))
        for train, test in splits:
            held_out[test] = predicted[_choose(misses[:, train]), test]
        found, errors = validation(timed, held_out), np.log(held_out / design.ms)
    factors = solve(design.matrix, design.ms, priors[chosen])
    before, factor = _before(stored, cost_models, timed)
    return msgspec.structs.replace(
        stored,
        date=now(),
        setup=setup,
        seconds=None,
        yardstick_ms=None,
        notes=(),
        kinds=design.scaled(factors),
        spread=max(spread_of(errors), stored.spread),
        validation=found,
        calibration=Calibration(source=source, count=len(timed), freedom=names[chosen], factor=factor, before=before),
    )


def _choose(misses: Array) -> int:
    """The least freedom that does not do clearly worse than the best."""
    losses = misses - misses[misses.mean(axis=1).argmin()]
    return int(np.argmax(losses.mean(axis=1) <= _WORTH_IT * losses.std(axis=1) / misses.shape[1] ** 0.5))


def _before(stored: PredictorFile, cost_models: CostModels, timed: Sequence[Timed]) -> tuple[Scores, float]:
    """How the source does on these timings, and their median ratio to its predictions."""
    rows = []
    for each in timed:
        found = estimate_known(cost_models, each.kernels.rows())
        rows.append(Comparison(each.name, each.ms, found.total_ms, *found.interval(stored.spread)))
    scores = score(rows)
    return scores.raw or scores, float(np.median([row.measured_ms / row.latency_ms for row in rows]))
