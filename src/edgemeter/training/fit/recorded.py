"""What builds on other CPUs taught: the costs that a build expects before its first probe.

They are kept in a Machine's units, so that they carry over to a processor with other peak rates and bandwidths.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from edgemeter.predictor.machine import Machine
from edgemeter.records.runtimes import facts_named
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import Coefficients, Prior, Term, load_prior, scaled_to, work_of
from edgemeter.training.fit.solver import Fit

RECORDED = Path(__file__).with_name("recorded.json")  # by runtime

_AT_PEAK_RATE = ("arithmetic", "depthwise", "occupancy", "spill")
_LEAST_KERNELS = 8  # of a key, for a recording to know its costs
_USUAL_SHARE = 0.15  # of the costs in `prior.toml`, which stays in: another CPU may have a cost that these lacked
_FIRMER = 0.8  # recorded costs are nearer the truth than those, so they are let move less


def recorded_costs(runtime: str | None) -> Coefficients:
    """Empty for a runtime that was never recorded."""
    return _by_runtime().get(facts_named(runtime).kernels_of or runtime or "", {})


@cache
def _by_runtime() -> dict[str, dict[str, dict[str, float]]]:
    return msgspec.json.decode(RECORDED.read_bytes(), type=dict[str, dict[str, dict[str, float]]])


def _units(terms: Iterable[Term], machine: Machine) -> dict[Term, float]:
    """For each term, the time of one multiply-add or of one byte, on the part of the machine that bounds it.

    Where the machine has no such figure, a term is left out.
    """
    peaks: dict[tuple[str, str], float] = {}  # the best of a class of work, which even a short build comes near
    for key, microkernel in machine.microkernels.items():
        work = work_of(key), key.precision
        peaks[work] = max(peaks.get(work, 0), microkernel.peak_gmacs)
    core = peaks.get(("conv", "float32"))
    memory = machine.memory_gb_per_s or machine.l3.gb_per_s
    by_resource = {"evicted": memory, "memory": memory, "fetch": machine.l3.gb_per_s}
    units = {}
    for term in terms:
        peak = peaks.get((term.work, term.precision)) if term.resource in _AT_PEAK_RATE else None
        if rate := peak or by_resource.get(term.resource, core):
            units[term] = 1e-6 / rate
    return units


def in_machine_units(data: Dataset, found: Fit) -> Coefficients:
    """Of the keys that a long build timed often enough."""
    keys = [key for key, members in data.members.items() if len(members) >= _LEAST_KERNELS]
    costs: dict[str, dict[str, float]] = {}
    for term, unit in _units(load_prior("probes", keys).costs, data.machine).items():
        costs.setdefault(term.key, {})[term.feature] = found.coefficients[term.key].get(term.feature, 0) / unit
    return costs


def pooled(recordings: Sequence[Coefficients]) -> Coefficients:
    """The mean, so that a cost which only some CPUs have is still expected in part."""
    values: dict[str, dict[str, list[float]]] = {}
    for costs in recordings:
        for key, own in costs.items():
            for feature, cost in own.items():
                values.setdefault(key, {}).setdefault(feature, []).append(cost)
    return {key: {name: float(f"{fmean(each):.2g}") for name, each in own.items()} for key, own in values.items()}


def recorded_prior(usual: Prior, recorded: Coefficients, machine: Machine) -> Prior:
    """`usual`, with the recordings' costs scaled to this machine."""
    known = {
        term: cost * unit
        for term, unit in _units(usual.costs, machine).items()
        if (cost := recorded.get(term.key, {}).get(term.feature)) is not None
    }
    if not known:
        return usual
    costs = {
        term: known[term] + _USUAL_SHARE * cost if term in known else cost
        for term, cost in scaled_to(known, usual.costs).items()
    }
    effects = tuple(tuple(effect._replace(sigma=effect.sigma * _FIRMER) for effect in each) for each in usual.effects)
    return replace(usual, costs=costs, effects=effects)
