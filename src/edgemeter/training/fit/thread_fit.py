"""From probes on more threads to a Scaling of the predictor that fewer threads gave.

The fewest threads get 65% of the budget and a whole set of cost models. The other counts learn only a cost for each
call, a serial part that is too short to split, and the parts that are split.
"""

from collections.abc import Sequence

import numpy as np

from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.threads import TERMS, Scaling, terms
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit import intervals
from edgemeter.training.fit.journal_fit import probe_dataset
from edgemeter.training.fit.prior import thread_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.journal import Sample


def fit_scaling(stored: PredictorFile, threads: int, samples: Sequence[Sample], notes: Sequence[str] = ()) -> Scaling:
    cost_models, corrector = CostModels(stored), DriftCorrector(samples)
    probes = [each for each in samples if each.is_probe and all(key in stored.kinds for key, *_ in each.kernels)]
    data = probe_dataset(probes, corrector).on(cost_models.machine)
    alone_ms = np.zeros(len(data.probe))
    for key, members in data.members.items():
        rows = np.full(len(members), cost_models.own_keys.index(key))
        alone_ms[members] = cost_models.estimate(rows, data.features(key))
    data.columns = dict(zip(TERMS, terms(alone_ms), strict=True))
    prior = thread_prior(stored.kinds, (stored.setup.threads or 1) / threads)
    found = fit(data, prior)
    networks = intervals.Networks(probes, corrector, cost_models)
    # These times are made from those on fewer threads, so they are no surer.
    spread = max(networks.spread(lambda rows: fit(data.only(rows), prior).ms), stored.spread)
    return Scaling(
        threads=threads,
        yardstick_ms=corrector.reference_ms,
        spread=spread,
        validation=networks.validation(found.ms, spread, notes),
        kinds={key: tuple(each.get(name, 0.0) for name in TERMS) for key, each in found.coefficients.items()},  # type: ignore[misc]
    )
