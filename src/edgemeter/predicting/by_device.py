"""Asking by device: which predictors answer for a model there, which answer is best, and what is missing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from edgemeter.formats.catalog import FORMATS, is_for_language
from edgemeter.graph.model import Graph
from edgemeter.predicting.predictor import Predictor, stored_of
from edgemeter.predictor.catalogue import device_part, has_words, split_clock, stored_paths
from edgemeter.predictor.obstacles import is_for_one_runtime
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.budget import rank
from edgemeter.records.doubts import of_kind
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.records.hardware import Hardware, RuntimeOnUnit, hardware_named
from edgemeter.records.runtimes import facts_of, has_kernels_for, processor_of, runtime_title

On = str | Sequence[str]  # names of devices, in a list or with commas


class AskedDevice(NamedTuple):
    hardware: Hardware
    predictors: list[Predictor]
    is_named: bool  # if not, it is one of several that a search found

    def running(self, graph: Graph) -> list[Predictor]:
        """With none for its own runtime, those with the same kernels. Their answers are in doubt."""
        own = [each for each in self.predictors if _runs(each, graph)]
        return own or [each for each in self.predictors if has_kernels_for(each.setup, graph.format)]

    def nothing_runs(self, graph: Graph) -> EdgemeterError:
        runtimes = some(list({_pair(each).runtime: None for each in self.predictors}))
        if graph.decoder:
            what, fix = "language models", "Build one there with `edgemeter build --runtime llama.cpp`"
        elif is_for_one_runtime(graph):
            what, fix = f"{FORMATS[graph.format].title} files", "Give the ONNX or PyTorch model that it was made from"
        else:
            what, fix = "such models", "Build one there with `edgemeter build`"
        return EdgemeterError(
            graph.name, f"{self.hardware.name} has predictors for {runtimes}, and none for {what}", fix
        )

    def gaps(self, answered: Sequence[Predictor]) -> list[str]:
        """The units and runtimes that models are shipped on there, and that these predictors do not stand for."""
        if any(is_for_language(stored_of(each).model_format) for each in answered):
            return []
        others = [each for each in self.predictors if not is_for_language(stored_of(each).model_format)]
        known = {_pair(each) for each in others}
        units = {_pair(each).unit for each in answered}
        lacking = [pair for pair in self.hardware.runs if pair not in known]
        # Every maker has several runtimes for one NPU, and they are much alike in speed.
        lacking = [pair for pair in lacking if not (pair.unit == "npu" and "npu" in units)]
        unreached = [pair for pair in self.hardware.runs if pair in known and pair.unit not in units]
        notes = [f"there is no predictor for {_listed(lacking)}"] if lacking else []
        if unreached:
            notes.append(f"{_listed(unreached)} would need the ONNX or PyTorch model that this file was made from")
        return notes


def _listed(pairs: Iterable[RuntimeOnUnit]) -> str:
    return ", or ".join(f"{pair.runtime} on its {pair.unit.upper()}" for pair in pairs)


def _pair(predictor: Predictor) -> RuntimeOnUnit:
    return RuntimeOnUnit(runtime_title(predictor.setup) or "an unknown runtime", processor_of(predictor.setup) or "cpu")


def _runs(predictor: Predictor, graph: Graph) -> bool:
    stored = stored_of(predictor)
    if bool(graph.decoder) != is_for_language(stored.model_format):
        return False
    if not is_for_one_runtime(graph):
        return True
    facts = facts_of(stored.setup)
    return graph.format in facts.reads if facts else graph.format == stored.model_format


def device_names(on: On) -> dict[str, bool]:
    """Each name is a device's own, a pattern, or words that any number of devices' records have.

    Those that were found come with their clocks, and with whether each is the only one that its name found.
    """
    asked = [name.strip() for each in ([on] if isinstance(on, str) else on) for name in each.split(",")]
    if not any(asked):
        raise UsageError("--on", "it names no device", "Give one, such as pi5")
    records = {name: hardware_named(name) for name in _paths_by_device()}
    parts = [split_clock(each) for each in asked if each]
    found = [[name + clock for name in _matching(words, records)] for words, clock in parts]
    return {one: [one] in found for several in found for one in several}


def devices_named(on: On) -> list[AskedDevice]:
    paths = _paths_by_device()
    chosen = ((*split_clock(each), is_named) for each, is_named in device_names(on).items())
    return [
        AskedDevice(
            hardware_named(name)._replace(name=name + clock),
            [Predictor.load(f"{path}{clock}") for path in paths[name]],
            is_named,
        )
        for name, clock, is_named in chosen
    ]


def _paths_by_device() -> dict[str, list[Path]]:
    paths = defaultdict(list)
    for path in stored_paths():
        paths[device_part(path.stem)].append(path)
    return paths


def _matching(asked: str, records: dict[str, Hardware]) -> list[str]:
    if exact := [name for name in records if _bare(name) == _bare(asked)]:
        return exact
    if found := [name for name, each in records.items() if each.kind and has_words(asked, name, each.names())]:
        return found
    near = get_close_matches(asked.lower()[:80], records, 4)
    fix = f"Did you mean {some(near)}? " if near else ""
    raise EdgemeterError(asked, "no device has this name", f"{fix}`edgemeter predictors WORD` searches the catalogue")


def _bare(name: str) -> str:
    return name.lower().replace("-", "").replace(" ", "")


def preference(found: Prediction) -> tuple[int, bool, float, float]:
    """The best has the lowest: by its verdict, by whether its time can be trusted, by that time, and by its bound."""
    is_unsettled = bool(of_kind("unbounded", found.doubts) or of_kind("certain", found.doubts))
    return rank(found.verdict) if found.verdict else 0, is_unsettled, found.latency_ms, found.high_ms
