"""What the simulated cores taught: the costs that a board with such a core is expected to have."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgemeter.graph.ops import WEIGHTED_FAMILIES
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.file import CostModel, PredictorFile
from edgemeter.records.documents import from_text
from edgemeter.records.runtimes import facts_named, processor_of
from edgemeter.records.setup import Setup
from edgemeter.training.fit.prior import Prior, costs_known_in, load_prior, scaled_to

SIMULATED = Path(__file__).with_name("simulated.json")  # by a core's predictor, in the terms of a table's
_SPREAD = 0.15  # of the logarithm of a network's time on a board, once the board's pace is known


@cache
def simulated_costs() -> dict[str, dict[KernelKey, CostModel]]:
    return msgspec.json.decode(SIMULATED.read_bytes(), type=dict[str, dict[KernelKey, CostModel]], dec_hook=from_text)


def core_named_in(setup: Setup) -> str | None:
    """As in `cortex-a76`. Of several kinds of core, the first is the largest."""
    core = re.search(r"cortex[- ]?([a-z][0-9]+)", (setup.cpu or "").lower())
    return f"cortex-{core[1]}" if core and processor_of(setup) in ("cpu", None) else None


def simulated_for(setup: Setup) -> list[str]:
    """The names of its core's predictors: one for its runtime, or all if it states none."""
    core, facts = core_named_in(setup), facts_named(setup.runtime)
    if not core or setup.delegate not in (None, facts.usual_delegate):  # another delegate has other kernels
        return []
    runtime = facts.family.removesuffix("runtime")
    start = f"{core}-{runtime}-" if runtime else f"{core}-"
    return [name for name in simulated_costs() if name.startswith(start)]


def core_prior(name: str, threads: int | None, keys: Iterable[KernelKey]) -> Prior:
    """With the core's kinds of kernel, and `keys`."""
    learned = simulated_costs()[name]
    usual = load_prior("simulated probes", sorted({*learned, *keys})).costs
    known = costs_known_in({key: model.coefficients for key, model in learned.items()}, usual)
    others = {term: cost for term, cost in scaled_to(known, usual).items() if term.key not in learned}
    costs = {term: known.get(term) or others[term] for term in usual if term in known or term in others}
    prior = load_prior("on a simulated core" if threads in (1, None) else "on several simulated cores", ())
    return replace(prior, costs={term: cost * prior.scales.get(term.resource, 1) for term, cost in costs.items()})


def core_predictor(name: str, setup: Setup, rules: tuple[str, ...]) -> PredictorFile:
    """In the terms of a table's, so that it blends with those."""
    learned = simulated_costs()[name]
    coefficients: dict[KernelKey, dict[str, float]] = {key: {} for key in learned}
    for term, cost in core_prior(name, setup.threads, ()).costs.items():
        coefficients[term.key][term.feature] = cost
    kinds = {key: replace(model, coefficients=coefficients[key]) for key, model in learned.items()}
    return PredictorFile(
        setup=setup, model_format=ANY_FORMAT, rules=rules, spread=_SPREAD, kinds=with_int8_as_dynamic(kinds)
    )


def with_int8_as_dynamic(kinds: dict[KernelKey, CostModel]) -> dict[KernelKey, CostModel]:
    """A runtime with only dynamic kernels runs any int8 model so, and keeps its other layers in float."""
    if not any(key.precision == "dynamic" for key in kinds):
        return kinds
    floats = (key for key in kinds if key.precision == "float32" and key.op.family not in WEIGHTED_FAMILIES)
    standing_in = [key for key in kinds if key.precision == "dynamic"] + [key for key in floats if kinds[key].samples]
    return kinds | {KernelKey.of(key.op, "int8", key.variant): kinds[key] for key in standing_in}
