"""Fitting a table from its simulated core, and choosing how much of that fit it keeps.

That is done for ncnn, TFLite and ONNX Runtime on an Arm CPU, unless XNNPACK is stated to be off. The fit moves only the
clock, the speed of int8, and a few resources such as the memory and the cost of waking threads. The table keeps all of
it, half or none, whichever has the least left-out error over the tables of its source, core and sort of threading, if
those have 20 rows.
"""

import re
from collections import defaultdict
from functools import cache

import kin
import numpy as np
import published
from msgspec.structs import replace

from edgemeter.records.runtimes import is_microcontroller
from edgemeter.training.fit.simulated import core_prior, simulated_for
from edgemeter.training.fit.solver import fit

# The simulated core that stands in for one of another name. The first pattern that fits decides.
_NEAREST = {
    "Cortex-A78": "Cortex-(X[0-9]|A7[12][05])",
    "Cortex-A76": "Kryo 4|Cortex-A75|Carmel|Apple M|Firestorm",
    "Cortex-A72": "Kryo|Cortex-A73|FTC664",
}
SHARES = 0, 0.5, 1  # of a table's costs that come from its core. The rest come from its kin
_WORTH_IT = 0.98  # of the kin's error, that a share must get under
_FEW_ROWS = 20  # in a group. Fewer may favour the core by chance
_MOST_LOG_ERROR = 0.5


def core_of(table):
    """The name of its simulated core's predictor, or None."""
    if is_microcontroller(table.setup):
        return None
    nearest = next((core for core, pattern in _NEAREST.items() if re.search(pattern, table.setup.cpu or "")), None)
    return next(iter(simulated_for(table.setup) or simulated_for(replace(table.setup, cpu=nearest))), None)


@cache
def _data_and_prior(name):
    table, (data, _) = published.table_named(name), kin.dataset_of((name,), None)
    return data, core_prior(core_of(table), table.setup.threads, data.members)


def fit_from_core(table, family=None):
    """It sees no row of `family`."""
    data, prior = _data_and_prior(table.name)
    return fit(data.only(np.flatnonzero([row.family != family for row in table.rows])), prior)


def left_out_ms(table):
    """Each row's time, with its family left out."""
    families = np.array([row.family for row in table.rows])
    found = np.zeros(len(families))
    for family in set(families):
        found[families == family] = fit_from_core(table, family).ms[families == family]
    return found


def cross_validate(tables, mapper=map):
    """As `kin.cross_validate` does, for the tables that have a simulated core."""
    simulated = [table for table in tables if core_of(table)]
    return dict(zip((table.name for table in simulated), mapper(left_out_ms, simulated), strict=True))


def group_of(table):
    """One table has too few rows to choose by. Those of one source on as many threads choose together."""
    return table.kin[0], table.credit, core_of(table), table.setup.threads == 1


def choose_shares(tables, by_kin, by_core):
    """By table: the share with the least left-out error in its group."""
    groups, shares = defaultdict(list), {}
    for table in (each for each in tables if each.name in by_core):
        groups[group_of(table)].append(table)
    for group in groups.values():
        errors = {share: np.mean([_error(table, by_kin, by_core, share) for table in group]) for share in SHARES}
        errors[0] *= _WORTH_IT if sum(len(table.rows) for table in group) >= _FEW_ROWS else 0
        shares |= dict.fromkeys((table.name for table in group), min(errors, key=errors.get))
    return shares


def blended_ms(name, by_kin, by_core, share):
    return share * np.array(by_core[name]) + (1 - share) * np.array(by_kin[name])


def _error(table, by_kin, by_core, share):
    errors = np.abs(np.log(blended_ms(table.name, by_kin, by_core, share) / [row.ms for row in table.rows]))
    return np.average(np.minimum(errors, _MOST_LOG_ERROR), weights=kin.weights([row.family for row in table.rows]))


def with_cores(tables, fits, shares):
    """`fits` are by table, from their kin."""
    chosen = (table for table in tables if shares.get(table.name))
    return fits | {table.name: _blended(table, fits[table.name], shares[table.name]) for table in chosen}


def _blended(table, fitted, share):
    """A kind of kernel that no kin ran takes all of its cost from the core."""
    from_core = fit_from_core(table)
    coefficients = dict(fitted.coefficients)
    for key, own in from_core.coefficients.items():
        kins = fitted.coefficients.get(key) if key in fitted.kin_data.members or key in fitted.data.members else None
        if kins and share < 1:
            names = dict.fromkeys((*own, *kins))
            own = {name: share * own.get(name, 0) + (1 - share) * kins.get(name, 0) for name in names}
        coefficients[key] = own
    return fitted._replace(coefficients=coefficients, ms=share * from_core.ms + (1 - share) * fitted.ms)
