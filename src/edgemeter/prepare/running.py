"""Running a TFLite or ONNX model for its outputs, in the child process that holds its runtime."""

from contextlib import suppress
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np

from edgemeter.graph.model import Graph, Tensor
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import (
    MAX_CHECKED,
    Array,
    Reference,
    Sample,
    broken,
    compare,
    take_reference,
    unloadable,
)
from edgemeter.prepare.parts import parts_of
from edgemeter.prepare.samples import Slot
from edgemeter.records.errors import RunError
from edgemeter.records.results.preparation import Check
from edgemeter.runtimes.catalog import runtime_for
from edgemeter.runtimes.child.arrays import decode_array, encode_array, make_input
from edgemeter.runtimes.inputs import describe_inputs
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target


class Runner:
    """Quantized inputs and outputs are given as the real numbers that they stand for."""

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        runtime = runtime_for(graph.name, graph.format)
        self.graph, self.target = graph, target or Target(runtime, runtime.default_delegate)
        self._session: Session | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._session:
            self._session.close()

    def load(self) -> Session:
        if self._session is None:
            self._session = Session(self.target)
            self._session.load(0, self.graph)
        return self._session

    def __call__(self, sample: Sample) -> Sample:
        inputs = [encode_array(_stored(tensor, array)) for tensor, array in zip(self.graph.inputs, sample, strict=True)]
        found = self.load().call(self.graph.name, "compute", msgspec.json.encode(inputs), key=0)
        return [_real(tensor, decode_array(each)) for tensor, each in zip(self.graph.outputs, found, strict=True)]


def reference_of(graph: Graph, samples: list[Sample], most: int = MAX_CHECKED) -> Reference:
    names = [tensor.name for tensor in graph.outputs]
    with Runner(graph) as run:
        try:
            run.load()
        except RunError as error:
            return unloadable(graph.name, names, error)
        reference = take_reference(graph.name, names, samples, run, most)
        for sample in () if reference.obstacle else _other_branches(graph, reference.samples):
            with suppress(RunError):  # that branch may need inputs of other shapes
                reference.results.append(run(sample))
                reference.samples.append(sample)
        return reference


def _other_branches(graph: Graph, samples: list[Sample]) -> list[Sample]:
    """Samples with a switch turned the other way, for each switch that never changes in them."""
    if not any(node.op == Op.IF for node in graph.walk()):
        return []
    switches = [i for i, tensor in enumerate(graph.inputs) if tensor.dtype == "bool" and tensor.size == 1]
    fixed = [i for i in switches if len({bool(sample[i].all()) for sample in samples}) == 1]
    return [[*sample[:i], np.asarray(~sample[i]), *sample[i + 1 :]] for i in fixed for sample in samples[:4]]


def check_file(
    reference: Reference, graph: Graph, tolerance: float, warnings: list[str], keep: list[Sample] | None = None
) -> Check:
    """`graph` has the reference's inputs and outputs, in their order."""
    with Runner(graph) as run:
        try:
            if reference.loads:
                run.load()
        except RunError as error:
            raise broken(reference, error) from error
        return compare(reference, run, run.target.runtime.name, tolerance, warnings, parts_of(graph), keep)


def slots_of(graph: Graph) -> list[Slot]:
    def draw(tensor: Tensor, spec: dict[str, Any], random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return _real(tensor, make_input(spec | {"shape": shape, "seed": int(random.integers(1 << 30))}))

    slots = []
    for tensor, spec in zip(graph.inputs, describe_inputs(graph, {}, 0), strict=True):
        slot = Slot(tensor.name, tensor.dims, tensor.dtype, partial(draw, tensor, spec))
        if _scale(tensor):
            low, high = _real(tensor, np.array([np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max]))
            slot = slot._replace(dtype="float32", pixels=(float(low), float(high)))
        slots.append(slot)
    return slots


def _scale(tensor: Tensor) -> tuple[float, int] | None:
    given = tensor.quantization
    return (given.scale, given.zero_point or 0) if given and given.scale and "int" in tensor.dtype else None


def _stored(tensor: Tensor, array: Array) -> Array:
    if scale := _scale(tensor):
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(np.rint(array / scale[0]) + scale[1], limits.min, limits.max), tensor.dtype)
    return array


def _real(tensor: Tensor, array: Array) -> Array:
    scale = _scale(tensor)
    return np.asarray((array.astype(np.float64) - scale[1]) * scale[0], np.float32) if scale else array
