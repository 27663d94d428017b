"""From networks' energies and latencies to an energy model."""

from collections.abc import Sequence

import numpy as np

from edgemeter.graph.ops import WEIGHTED_FAMILIES
from edgemeter.predictor.quantities.energy import EnergyModel, is_integer
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.fit.holdout import Timed, sigma_of

_OTHER_PRECISION_SIGMA = 0.1  # where only float, or only integers, were metered


def fit_energy(timed: Sequence[Timed], includes: str | None = None) -> EnergyModel | None:
    """None if no network has an energy. Each power is the median of its networks'."""
    metered = [each for each in timed if each.mj]
    if not metered:
        return None
    powers = np.log([(each.mj or 0) / each.ms for each in metered])
    in_integers = np.array([_is_in_integers(each.kernels) for each in metered])
    has_both = in_integers.any() and not in_integers.all()
    of_floats, of_integers = (np.median(powers[own] if has_both else powers) for own in (~in_integers, in_integers))
    errors = powers - np.where(in_integers, of_integers, of_floats)
    spread = np.hypot(sigma_of(errors), 0 if has_both else _OTHER_PRECISION_SIGMA)
    return EnergyModel(
        samples=len(metered),
        spread=round(float(spread), 4),
        float_watts=float(f"{np.exp(of_floats):.4g}"),
        integer_watts=float(f"{np.exp(of_integers):.4g}"),
        includes=includes,
    )


def _is_in_integers(kernels: Kernels) -> bool:
    weighted = [is_integer(key) for key in kernels.keys if key.op.family in WEIGHTED_FAMILIES]
    return 2 * sum(weighted) > len(weighted)
