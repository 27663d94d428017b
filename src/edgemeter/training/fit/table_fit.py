"""From whole networks' latencies to a predictor."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.predictor.features import RANGED, Array
from edgemeter.predictor.file import ANY_FORMAT, CostModel, PredictorFile
from edgemeter.records.measurement import now
from edgemeter.records.setup import Setup
from edgemeter.training.fit.correction import DEPTH, Boosting, correct
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.domain import learn_domain
from edgemeter.training.fit.holdout import Timed, folds, spread_of, validation
from edgemeter.training.fit.priors import ALWAYS, physical_priors, terms_of
from edgemeter.training.fit.shrinkage import solve

MIN_NETWORKS = 10

# A table shows nothing of what its runtime fuses, so padding is taken as part of the window that reads it.
RULES = ("integer_pad+conv", "pad+average_pool", "pad+conv", "pad+max_pool", "transpose+matmul")

_PLENTY = 3000  # networks: with this many, the tenth that validates is not worth a second fit
_ENOUGH_HELD_OUT = 300
_MAX_ADDITIVE_ROWS = 8000
# Nothing here depends on how a format stores weights or shape operands.
_TRAITS = """
rows columns depth taps stride width valid operands reuses_input clamp matrix_elements traffic macs reduction
columns_alignment depth_alignment columns_tail
"""
_BOOSTING = Boosting(
    traits=tuple(_TRAITS.split()),
    shared_by_op=True,
    max_rounds=70,
    settings={"learning_rate": 0.25, "min_data_in_leaf": 10, "min_sum_hessian_in_leaf": 3.0, "lambda_l2": 10.0},
)


class _Additive:
    """The additive part, for any choice of the table's rows."""

    def __init__(self, data: Dataset) -> None:
        self.ms = data.ms
        self.terms = [term for kind in dict.fromkeys((*data.kinds, *ALWAYS)) for term in terms_of(kind)]
        self.priors = physical_priors(self.terms)
        self.design = np.zeros((len(data.ms), len(self.terms)))
        for kind, members in data.kinds.items():
            features = data.features(members)
            for column, term in enumerate(self.terms):
                if term.kind == kind:
                    self.design[:, column] = data.sums(members, features[term.feature])

    def fit(self, rows: NDArray[np.intp]) -> dict[str, dict[str, float]]:
        rows = np.random.default_rng(0).permutation(rows)[:_MAX_ADDITIVE_ROWS]
        values = np.mean([solve(self.design[rows], self.ms[rows], prior) for prior in self.priors], axis=0)
        found: dict[str, dict[str, float]] = {}
        for term, value in zip(self.terms, values, strict=True):
            found.setdefault(term.kind, {})[term.feature] = float(f"{value:.5g}")
        return found

    def predict(self, train: NDArray[np.intp], rows: NDArray[np.intp]) -> Array:
        return self.design[rows] @ solve(self.design[train], self.ms[train], self.priors[1])


def fit_table(timed: Sequence[Timed], setup: Setup) -> PredictorFile:
    """Needs at least two distinct networks."""
    data = Dataset([each.kernels for each in timed], [each.ms for each in timed])
    additive = _Additive(data)
    held: list[int] = []
    predicted: list[float] = []
    for train, test in folds(timed, 10 if len(timed) >= _PLENTY else 5):
        stored, totals = _fit(data, additive, train, setup)
        held += test.tolist()
        predicted += totals[test].tolist()
        if len(held) >= _ENOUGH_HELD_OUT:
            break
    if len(timed) < _PLENTY:
        stored, _ = _fit(data, additive, np.arange(len(timed)), setup)
    spread = spread_of(np.log(predicted / data.ms[held]))
    return msgspec.structs.replace(
        stored,
        spread=spread,
        familiar=learn_domain([each.kernels for each in timed], data.ms, spread, additive.predict),
        validation=validation([timed[row] for row in held], np.array(predicted)),
    )


def _fit(data: Dataset, additive: _Additive, rows: NDArray[np.intp], setup: Setup) -> tuple[PredictorFile, Array]:
    """The cost models that `rows` give, and their totals for every network."""
    coefficients = additive.fit(rows)
    data.sample_weight = np.isin(np.arange(len(data.ms)), rows).astype(np.float64)
    kernel_ms, limits, samples = np.zeros(len(data.probe)), {}, {}
    for kind, members in data.kinds.items():
        features, trained = data.features(members), data.sample_weight[data.probe[members]] > 0
        kernel_ms[members] = list(coefficients[kind].values()) @ features.matrix(list(coefficients[kind]))
        samples[kind] = int(trained.sum())
        limits[kind] = {name: float(features[name][trained].max()) for name in RANGED if samples[kind]}
    forest, kernel_ms = correct(data, kernel_ms * data.times, _BOOSTING)
    kinds = {
        kind: CostModel(
            samples=samples.get(kind, 0),
            spread=0.0,
            coefficients=values,
            limits={name: most for name, most in limits.get(kind, {}).items() if name != "weight_bytes"},
            trees=tuple(forest.roots.get(kind, ())),
        )
        for kind, values in coefficients.items()
    }
    stored = PredictorFile(
        date=now(),
        setup=setup,
        model_format=ANY_FORMAT,
        rules=RULES,
        spread=0.0,
        notes=tuple(forest.warnings),
        kinds=kinds,
        tree_features=_BOOSTING.traits,
        tree_depth=DEPTH,
        tree_nodes=forest.to_bytes(),
    )
    return stored, data.totals(kernel_ms)
