"""The samples that calibrate a model and those that check it, and how a quantized form does on them."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import MAX_CHECKED, FailedCheck, Reference, Sample
from edgemeter.prepare.converting import read_result
from edgemeter.prepare.quantization.agreement import agreements, expected_agreement, relative_error, share_of
from edgemeter.prepare.quantization.labels import Labels, accuracies, labels_for
from edgemeter.prepare.running import check_file, reference_of, slots_of
from edgemeter.prepare.samples import Feeding, calibration_samples, gather
from edgemeter.prepare.sources import Source
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.preparation import Check, Share
from edgemeter.runtimes.loading import load_graph

_LEAST_TO_SPLIT = 8  # samples, for some to be held out
_LEAST_TO_HALVE = 16  # of fewer, calibration can spare only a third
_MOST_VALUES = 1 << 25  # of the outputs that are compared
_TO_CHOOSE = 32  # samples, on which ways of calibrating are compared


class Judged(NamedTuple):
    check: Check
    warnings: list[str]
    least_agreement: float | None = None  # of all that the samples show, those that calibrated too
    accuracy: Share | None = None


class Judge:
    def __init__(
        self, source: Source, before: Graph, feeding: Feeding, task: str, *, calibrates: bool, searches: bool
    ) -> None:
        self.source = source
        self.task = task
        self.calibrates = calibrates
        self.searches = searches
        others = (self._signature(before, name, feeding) for name in before.signatures if name != before.signature)
        self.graphs = [before, *others]
        self.feeding = replace(feeding, shapes={})  # they are the Graphs' by now
        self._labels: dict[int, int] = {}  # by the identity of each sample

    def _signature(self, main: Graph, name: str, feeding: Feeding) -> Graph:
        try:
            return replace(load_graph(main.files()[0], SharedShapes(feeding.shapes), name), name=main.name)
        except EdgemeterError as error:
            raise EdgemeterError(main.name, f"in its signature {name}: {error.cause}", error.fix) from error

    @cached_property
    def samples(self) -> list[list[Sample]]:
        """Of each signature."""
        source = self.source
        slots = slots_of(self.graphs[0])
        if self.calibrates:
            return [calibration_samples(source, slots, self.feeding), *map(self._other_samples, self.graphs[1:])]
        own = gather(source.name, slots, self.feeding, source.notes, MAX_CHECKED)
        return [own, *map(self._other_samples, self.graphs[1:])]

    def _other_samples(self, graph: Graph) -> list[Sample]:
        """The user's, if they fit this signature too."""
        with suppress(EdgemeterError):
            return gather(graph.name, slots_of(graph), self.feeding, [], MAX_CHECKED)
        if self.calibrates:
            self.source.warnings.append(
                f"the samples do not fit the signature {graph.signature}, which was calibrated on random data"
            )
        return gather(graph.name, slots_of(graph), Feeding(), [], MAX_CHECKED)

    def read_labels(self, given: Labels | None) -> None:
        if given is not None:
            found = labels_for(given, self.feeding.data, len(self.samples[0]), self.graphs[0])
            self._labels = dict(zip(map(id, self.samples[0]), found, strict=True))

    @cached_property
    def is_split(self) -> bool:
        return self.feeding.data is not None and len(self.samples[0]) >= _LEAST_TO_SPLIT

    @cached_property
    def split(self) -> tuple[list[Sample], list[Sample]]:
        """The main signature's samples that calibrate and steer, and those that only check. Too few serve for both."""
        samples = self.samples[0]
        if self.is_split and self.calibrates and not self.searches and len(samples) < _LEAST_TO_HALVE:
            return [each for index, each in enumerate(samples) if index % 3 != 1], samples[1::3]
        return (samples[::2], samples[1::2]) if self.is_split else (samples, samples)

    @cached_property
    def most(self) -> int:
        """Of the user's samples, as many are compared as fit in memory."""
        size = sum(tensor.size for tensor in self.graphs[0].outputs if tensor.shape is not None)
        return max(_MOST_VALUES // (size or 1), MAX_CHECKED) if self.feeding.data is not None else MAX_CHECKED

    def run_original(self) -> None:
        """Sets `references`, on the held-out samples of each signature, and `steering`, on the others."""
        main = self.graphs[0]
        steers = self.most if self.searches else _TO_CHOOSE * (self.calibrates and self.is_split)
        with ThreadPoolExecutor(1) as pool:
            steering = pool.submit(reference_of, main, self.split[0], steers) if steers else None
            found = [
                reference_of(main, self.split[1], self.most),
                *map(reference_of, self.graphs[1:], self.samples[1:]),
            ]
        for graph, reference in zip(self.graphs[1:], found[1:], strict=True):
            reference.outputs = [f"{name} of the signature {graph.signature}" for name in reference.outputs]
            reference.obstacle = reference.obstacle and f"in the signature {graph.signature}, {reference.obstacle}"
        self.references = found
        self.steering = steering.result() if steering else found[0]
        self.obstacle = next(filter(None, (each.obstacle for each in (*found, self.steering))), None)
        if self.calibrates and self.obstacle:
            fix = "Give inputs that it runs on with --data, or use --to dynamic, which needs no run"
            raise EdgemeterError(self.source.name, f"it cannot be calibrated: {self.obstacle}", fix)

    def read(self, data: bytes, like: Graph | None = None) -> Graph:
        like = like or self.graphs[0]
        shapes = {tensor.name: tensor.dims for tensor in like.inputs}
        try:
            return read_result(self.source, like.format, data, shapes, like.signature)
        except EdgemeterError as error:  # the original was read at these shapes
            raise FailedCheck(self.source.name, f"in the result, {error.cause}", "Try another --to") from error

    def errors(self, candidates: Sequence[Graph]) -> list[float]:
        """Of each one's outputs, on the same few steering samples whether or not there is a search."""
        whole = self.steering
        few = whole
        if len(whole.samples) > _TO_CHOOSE:
            places = [index * len(whole.samples) // _TO_CHOOSE for index in range(_TO_CHOOSE)]
            few = replace(whole, samples=[whole.samples[i] for i in places], results=[whole.results[i] for i in places])
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda graph: relative_error(few.results, _outputs(few, graph)), candidates))

    def judge(self, after: Graph, tolerance: float, *, steers: bool = False) -> Judged:
        """Raises FailedCheck unless every signature runs, within the tolerance."""
        warnings: list[str] = []
        outputs: list[Sample] = []
        with ThreadPoolExecutor(1) as pool:
            steered = pool.submit(_outputs, self.steering, after) if steers else None
            checks = [check_file(self.references[0], after, tolerance, warnings, outputs)]
        for graph, reference in zip(self.graphs[1:], self.references[1:], strict=True):
            with open(after.files()[0], "rb") as file, self.source.trial():
                checks.append(check_file(reference, self.read(file.read(), graph), tolerance, warnings))
        worst = max(checks, key=lambda check: check.scaled_difference or 0)
        figures: dict[str, Any] = {"samples": sum(check.samples for check in checks)}
        if not outputs:
            return Judged(msgspec.structs.replace(worst, **figures), warnings)
        before = self.references[0].results
        agreed = share_of(agreements(self.task, before, outputs))
        figures |= {"agreement": agreed.value, "agreement_low": agreed.low, "agreement_high": agreed.high}
        figures |= {"task": self.task, "held_out": self.is_split or (self.feeding.data is None and not self.calibrates)}
        least = agreed.value
        if steered:
            more = steered.result()
            least = min(
                least,
                share_of(agreements(self.task, self.steering.results, more)).value,
                expected_agreement(self.task, [*before, *self.steering.results], [*outputs, *more]),
            )
        return Judged(msgspec.structs.replace(worst, **figures), warnings, least, self.accuracy(outputs))

    def labelled(self, outputs: Sequence[Sample]) -> list[tuple[int, Sample]]:
        """`outputs` are those on the held-out samples."""
        pairs = zip(self.references[0].samples, outputs, strict=True)
        return [(self._labels[id(sample)], output) for sample, output in pairs if id(sample) in self._labels]

    def accuracy(self, outputs: Sequence[Sample]) -> Share | None:
        return share_of(accuracies(labelled)) if (labelled := self.labelled(outputs)) else None


def _outputs(reference: Reference, graph: Graph) -> list[Sample]:
    found: list[Sample] = []
    check_file(reference, graph, math.inf, [], found)
    return found
