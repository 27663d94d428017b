"""The doubts that have no bound, and the certain failures: what keeps an estimate from settling a budget."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Literal

from edgemeter.formats.catalog import FORMATS, is_for_language
from edgemeter.graph.dependence import sizing_warning
from edgemeter.graph.model import Graph
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.quantities.memory import runtime_memory
from edgemeter.records.doubts import Code, Doubt
from edgemeter.records.errors import some
from edgemeter.records.quantities import MB, Estimate, megabytes
from edgemeter.records.runtimes import facts_named, facts_of, runtime_title
from edgemeter.records.setup import Setup

_HELD = ("weights", "reordered_weights", "other_constants", "tables", "state", "live_tensors")
_OVER: dict[str, Code] = {"ram": "over_ram", "flash": "over_flash"}
_NEAR: dict[str, Code] = {"ram": "near_ram", "flash": "near_flash"}


def about_model(graph: Graph, stored: PredictorFile) -> Iterator[Doubt]:
    runtime = runtime_title(stored.setup) or "this runtime"
    if graph.decoder and not is_for_language(stored.model_format):
        message = f"this predictor for {runtime} timed no language model; use one that did, as for llama.cpp"
        yield Doubt("not_for_language", message, "unbounded")
    elif not _can_reach(graph, stored):
        title = FORMATS[graph.format].title
        message = f"this is the time on {runtime}, which neither reads {title} files nor has a converter for them"
        fix = f"use a predictor for a runtime that reads {title}, or give the model that this file was made from"
        yield Doubt("wrong_format", f"{message}; {fix}", "unbounded", graph.format)
    elif lacking := _lacking_on_micro(graph, stored):
        message = f"{runtime} has no kernel for {some(lacking)}; replace that, or register a kernel of your own"
        yield Doubt("unsupported_op", message, "unbounded", ", ".join(lacking))
    if graph.sized_by:
        message = f"{sizing_warning(graph.sized_by)}; give real ones with --input NAME=FILE.npy"
        yield Doubt("data_dependent_size", message, "unbounded")
    if graph.has_stale_shapes:
        message = "its shapes are the stored ones, which a run may change; give a file that its runtime loads"
        yield Doubt("unchecked_shapes", message, "unbounded")


def _lacking_on_micro(graph: Graph, stored: PredictorFile) -> list[str]:
    """A model that edgemeter made or changed has no file, and its ops have no names of the format's."""
    own = FORMATS.get(graph.format)
    if not (facts_named(stored.setup.runtime).has_arena and own and own.micro and graph.path):
        return []
    return list(resolve_name(own.micro)(graph).lacks)


def is_for_one_runtime(graph: Graph) -> bool:
    """Whether it is a file in a format that was made for one runtime. A config is no file of its format."""
    own = FORMATS.builtin.get(graph.format)
    return bool(own and own.is_final) and not (graph.decoder and not graph.path)


def _can_reach(graph: Graph, stored: PredictorFile) -> bool:
    """Whether the model can get onto the predictor's runtime."""
    if not is_for_one_runtime(graph):
        return True
    if facts := facts_of(stored.setup):
        return graph.format in facts.takes
    return stored.model_format in (ANY_FORMAT, graph.format, FORMATS[graph.format].packs)


def unsupported(ops: list[str]) -> Doubt:
    message = f"the time of {some(ops)} is unknown, so the total is a lower bound; give it with --op-cost OP=MS"
    return Doubt("unsupported_op", message, "unbounded")


def about_room(part: Literal["ram", "flash"], needed: Estimate | None, setup: Setup) -> Iterator[Doubt]:
    """Of a microcontroller. The application needs some of each too, which is for a budget to say."""
    title, limit = ("RAM", setup.ram_bytes) if part == "ram" else ("flash", setup.storage_bytes)
    if not (needed and limit) or needed.high * MB <= limit:
        return
    device = f"{setup.product or 'the device'} has {megabytes(limit / MB)}"
    if needed.low * MB > limit:
        message = (
            f"it needs {megabytes(needed.value)} of {title}, and {device}; use a smaller model, or external {title}"
        )
        yield Doubt(_OVER[part], message, "certain")
    else:
        message = f"it may need {megabytes(needed.high)} of {title}, and {device}; check with the runtime's own tools"
        yield Doubt(_NEAR[part], message, "unbounded")


def about_ram(graph: Graph, amounts: Mapping[str, float], stored: PredictorFile) -> Iterator[Doubt]:
    if not stored.setup.ram_bytes:
        return
    ram_mb = stored.setup.ram_bytes / MB
    needed_mb, most_mb = needed_ram(amounts, stored, is_for_language=bool(graph.decoder))
    if most_mb <= ram_mb:
        return
    device = f"{stored.setup.product or 'the device'} has {ram_mb:,.0f} MB of RAM"
    if needed_mb > ram_mb:
        message = f"it needs {needed_mb:,.0f} MB of memory, and {device}; use a smaller model or smaller weights"
        yield Doubt("over_ram", message, "certain")
    else:
        message = f"it may need {most_mb:,.0f} MB of memory, and {device}; measure the model"
        yield Doubt("near_ram", message, "unbounded")


def needed_ram(amounts: Mapping[str, float], stored: PredictorFile, *, is_for_language: bool) -> tuple[float, float]:
    """The MB that it needs, and that it may need, with the runtime's own.

    Where memory was never measured, only the weights and tensors are certain, and floats may be kept at half size.
    """
    runtime_mb = runtime_memory(stored.memory, stored.setup) or 0
    if stored.memory:
        peak = stored.memory.estimate(amounts)
        return peak.value + runtime_mb, peak.high + runtime_mb
    held = sum([amounts[name] for name in _HELD])
    return held if is_for_language else held / 2, held + runtime_mb


def is_within_ram(amounts: Mapping[str, float], stored: PredictorFile) -> bool:
    ram_bytes = stored.setup.ram_bytes
    return not ram_bytes or needed_ram(amounts, stored, is_for_language=False)[1] * MB < ram_bytes / 2
