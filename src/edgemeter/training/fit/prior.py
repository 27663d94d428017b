"""The terms of the cost models, and what is expected of their coefficients. The figures are in `prior.toml`."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from edgemeter.formats.catalog import is_for_language
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernels import CALL_KEY
from edgemeter.lowering.rows import KernelKey
from edgemeter.records.runtimes import MEMORY_HABITS, OTHER_HABITS, facts_named


class Term(NamedTuple):
    """One coefficient. Effects group terms by these fields."""

    key: KernelKey
    op: str
    precision: str
    is_float: bool
    work: str
    feature: str
    resource: str
    kind: str = ""  # the key, unless every kind of kernel has the same coefficient
    is_added: bool = False  # by a calibration, to those of its source

    @property
    def tied_feature(self) -> str:
        return _FILE.tied.get(self.feature, self.feature)

    @property
    def is_slow_path(self) -> bool:
        """Of work that a runtime may have no fast code for, which makes it slower by any factor."""
        return self.resource == "frames"


class Effect(NamedTuple):
    fields: tuple[str, ...]
    sigma: float
    skew: float


class Prior(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    effects: tuple[tuple[Effect, ...], ...]
    noise: float
    slow_reach: float = 1.0
    max_evidence: float = math.inf
    stands_within: float = 1.0  # of memory: a fit that moves no count by this factor leaves them all as they were
    term_sets: tuple[str, ...] = ()  # in place of the usual terms. A later one overrides an earlier one
    scales: dict[str, float] = {}
    untyped: tuple[str, ...] = ()  # resources that cost the same in every precision
    like_sums: tuple[str, ...] = ()  # ops whose costs move with those of a sum of two tensors
    in_kin: tuple[Effect, ...] = ()  # in place of the usual effects of those fields, for a narrower group
    costs: dict[Term, float] = {}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    shared: list[str]
    classes: dict[str, list[str]]
    passes: dict[Op, float]
    tied: dict[str, str]
    terms: dict[str, dict[str, tuple[str, float]]]
    term_sets: dict[str, dict[str, dict[str, tuple[str, float]]]]
    threads: dict[str, tuple[float, float]]
    priors: dict[str, Prior]


class _Differences(msgspec.Struct, forbid_unknown_fields=True):
    term_sets: tuple[str, ...] = ()
    scales: dict[str, float] = {}
    like_sums: tuple[str, ...] = ()
    effects: tuple[Effect, ...] = ()
    in_kin: tuple[Effect, ...] = ()


class _Kin(msgspec.Struct, forbid_unknown_fields=True):
    term_sets: dict[str, dict[str, dict[str, tuple[str, float]]]]
    priors: dict[str, Prior]
    runtimes: dict[str, _Differences]


_FILE = msgspec.toml.decode(Path(__file__).with_name("prior.toml").read_bytes(), type=_File)
_KIN = msgspec.toml.decode(Path(__file__).with_name("kin.toml").read_bytes(), type=_Kin)

Coefficients = Mapping[str, Mapping[str, float]]  # by kernel key and feature


def load_prior(name: str, keys: Iterable[KernelKey]) -> Prior:
    """With the terms of these kernel keys."""
    return _with_terms((_FILE.priors | _KIN.priors)[name], keys)


def _with_terms(prior: Prior, keys: Iterable[KernelKey]) -> Prior:
    costs = {}
    for key in keys:
        for term, cost in costs_of(key, prior.term_sets).items():
            grouped = term._replace(precision="") if term.resource in prior.untyped else term
            if term.op in prior.like_sums:
                grouped = grouped._replace(op=Op.ADD, kind=f"add/{term.precision}/same")
                cost /= _FILE.passes.get(Op(term.op), 1) if _is_lookup(term) else 1
            scales = (prior.scales.get(name, 1) for name in (term.op, term.resource, term.precision))
            costs[grouped] = cost * math.prod(scales)
    return msgspec.structs.replace(prior, costs=costs)


def table_prior(group: str, keys: Iterable[KernelKey]) -> Prior:
    """For a runtime on a kind of processor, as in `hexagon npu`."""
    usual = _KIN.priors.get(group) or _KIN.priors[group.rpartition(" ")[2]]
    own = _KIN.runtimes.get(group, _Differences())
    prior = msgspec.structs.replace(
        usual,
        term_sets=usual.term_sets + own.term_sets,
        scales=usual.scales | own.scales,
        like_sums=usual.like_sums + own.like_sums,
        effects=tuple(each + own.effects for each in usual.effects),
        in_kin=own.in_kin,
    )
    return _with_terms(prior, keys)


def _is_lookup(term: Term) -> bool:
    """In 8 bits, any function of one value is one pass through a table."""
    return term.precision in ("int8", "uint8") and term.resource == "stream"


def costs_known_in(learned: Coefficients, usual: Mapping[Term, float]) -> dict[Term, float]:
    return {term: cost for term in usual if (cost := learned.get(term.key, {}).get(term.feature))}


def scaled_to(known: Mapping[Term, float], usual: Mapping[Term, float]) -> dict[Term, float]:
    """The usual costs in the unit of the known ones, so that a term which those lack keeps its place among the rest."""
    unit = median(cost / usual[term] for term, cost in known.items())
    return {term: cost * unit for term, cost in usual.items()}


def kin_prior(widest: Prior, learned: Coefficients) -> Prior:
    """Expects what was learned from a wider group of devices."""
    prior = _KIN.priors["kin"]
    known = costs_known_in(learned, widest.costs)
    costs = scaled_to(known, widest.costs) | known
    effects = tuple({effect.fields: effect for effect in (*prior.effects[0], *widest.in_kin)}.values())
    return msgspec.structs.replace(prior, costs=costs, effects=(effects,), noise=max(widest.noise, prior.noise))


def thread_prior(keys: Iterable[KernelKey], share: float) -> Prior:
    """`share` is what is left of the time of work that is split perfectly."""
    costs = {
        next(iter(costs_of(key)))._replace(feature=name, resource=name): serial + share * parallel
        for key in keys
        for name, (serial, parallel) in _FILE.threads.items()
    }
    return msgspec.structs.replace(_FILE.priors["threads"], costs=costs)


def knows_memory(runtime: str | None) -> bool:
    return runtime in MEMORY_HABITS


def memory_prior(runtime: str | None) -> Prior:
    usual = "memory" if knows_memory(runtime) else "unknown_memory"
    name = "decoder_memory" if any(map(is_for_language, facts_named(runtime).takes)) else usual
    return amounts_prior(name, MEMORY_HABITS.get(runtime or "", OTHER_HABITS))


def amounts_prior(name: str, copies: Mapping[str, float]) -> Prior:
    """`copies` says how many are expected of each amount of data."""
    term = next(iter(costs_of(CALL_KEY)))
    costs = {term._replace(feature=amount): each for amount, each in copies.items()}
    return msgspec.structs.replace(_FILE.priors[name], costs=costs)


def work_of(key: KernelKey) -> str:
    """Kernels of one class of work run much the same code."""
    return _classes(key)[0]


def _classes(key: KernelKey) -> tuple[str, str]:
    """Its class of work, and the class in `prior.toml` that has its terms."""
    family = str(key.op.family)
    if key.is_portable:
        return ("portable_copy",) * 2 if family in ("reshape", "copy") else ("portable", "portable")
    if family == "recurrent" or (family == "matmul" and key.variant == "vector"):
        return "vector", "vector"
    if key.op == Op.DEPTHWISE_CONV:
        return key.op.value, key.op.value
    if key.op == Op.SCATTER:
        return "scatter", "scatter"
    if key.variant == "flash":
        return "conv", "flash"
    if family in ("conv", "matmul"):
        return "conv", "window" if family == "conv" and key.variant != "pointwise" else "product"
    if family in ("unary", "binary"):
        return "elementwise", family
    return family, "transpose" if family == "reorder" else family


@cache
def costs_of(key: KernelKey, term_sets: tuple[str, ...] = ()) -> dict[Term, float]:
    op = key.op
    precision = key.precision
    work, name = _classes(key)
    sets = _FILE.classes.get(name, _FILE.classes["stream"])
    tables = [(_FILE.term_sets | _KIN.term_sets)[each] for each in term_sets] or [_FILE.terms]
    found = {feature: term for table in tables for each in sets for feature, term in table.get(each, {}).items()}
    kernel, passes = (key, op, precision, precision in ("float32", "any"), work), _FILE.passes.get(op, 1)
    return {
        Term(key, "", "", True, "", name, use) if use in _FILE.shared else Term(*kernel, name, use, key): cost
        * (passes if use == "stream" else 1)
        for name, (use, cost) in found.items()
    }
