"""Describing a model, and getting one to try."""

import os
from collections import Counter
from pkgutil import resolve_name

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.denormals import denormal_weights
from edgemeter.formats.format import MicroNeeds
from edgemeter.graph.counts import multiply_adds, parameters, weights_bytes
from edgemeter.graph.dependence import sizing_warning
from edgemeter.graph.model import DamagedModel, Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.verify import verify
from edgemeter.lowering.footprint import peak_tensor_bytes
from edgemeter.lowering.kernels import lower
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.records.files import StrPath, check_output, write_atomic
from edgemeter.records.results.inspection import Inspection, Port
from edgemeter.runtimes.loading import load_graph


def inspect(graph: Graph) -> Inspection:
    nodes = list(graph.walk())
    warnings = list(graph.notes)
    if graph.sized_by:
        warnings.append(f"{sizing_warning(graph.sized_by)}, so the shapes and counts may be far from a real run's")
    if opaque := list({node.source_op: None for node in nodes if _is_opaque(node)}):
        warnings.append(f"the work inside {some(opaque)} is unknown, and is not counted")
    if tiny := denormal_weights(graph):
        warnings.append(f"denormal weights, which can slow a CPU severalfold, in {some(tiny, 3)}; flush them to zero")
    if missing := graph.missing_files():
        warnings.append(f"the weights file {some(missing)} is missing; the model can be predicted but not measured")
    is_sound = _is_sound(graph)
    micro = _micro_needs(graph) if is_sound else None
    return Inspection(
        model=graph.name,
        format=graph.format,
        ops=len(nodes),
        op_types=dict(Counter(node.source_op for node in nodes).most_common()),
        macs=multiply_adds(graph),
        parameters=parameters(graph),
        weights_bytes=weights_bytes(graph),
        peak_tensor_bytes=_peak_tensor_bytes(graph) if is_sound else None,
        arena_bytes=micro.arena_bytes if micro else None,
        flash_bytes=os.path.getsize(graph.path) if micro and graph.path and os.path.isfile(graph.path) else None,
        lacking_on_micro=micro.lacks if micro else (),
        inputs=tuple(map(port_of, graph.inputs)),
        outputs=tuple(map(port_of, graph.outputs)),
        signature=graph.signature,
        signatures=graph.signatures,
        warnings=tuple(warnings),
    )


def _is_sound(graph: Graph) -> bool:
    try:
        verify(graph)
    except DamagedModel:
        return False
    return True


def _peak_tensor_bytes(graph: Graph) -> int | None:
    """With the ops run one by one in the file's order, as a runtime that fuses nothing runs them."""
    if graph.sized_by:
        return None
    try:
        return peak_tensor_bytes(lower(graph, frozenset(["fold:constants"])))
    except (DamagedModel, EdgemeterError):
        return None


def _micro_needs(graph: Graph) -> MicroNeeds | None:
    if not ((found := FORMATS.get(graph.format)) and found.micro):
        return None
    needs: MicroNeeds = resolve_name(found.micro)(graph)
    return needs


def _is_opaque(node: Node) -> bool:
    return node.op in (Op.CUSTOM, Op.UNKNOWN) and node.macs is None


def port_of(tensor: Tensor) -> Port:
    if given := tensor.quantization:
        return Port(tensor.name, tensor.shape, tensor.dtype, given.scale, given.zero_point)
    return Port(tensor.name, tensor.shape, tensor.dtype)


def write_example(path: StrPath) -> None:
    from edgemeter.formats.example import example_model

    model_format = os.path.splitext(path)[1].lower().lstrip(".")
    if not ((found := FORMATS.get(model_format)) and found.write):
        endings = " or ".join(f".{model_format.name}" for model_format in FORMATS if model_format.write)
        raise UsageError(path, "the name gives no format", f"End it in {endings}")
    check_output(path)
    data = example_model(model_format)
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read(len(data) + 1) != data:
                raise UsageError(path, "another file has this name", "Choose a new name")
    write_atomic(path, data)


def torchvision_model(name: str, shape: tuple[int, ...] = (1, 3, 224, 224)) -> Graph:
    """A torchvision classifier, by its own name or by nn-Meter's for it."""
    short = {"squeezenet": "squeezenet1_0", "shufflenet_v2": "shufflenet_v2_x1_0", "mnasnet": "mnasnet1_0"}
    graph = load_graph(f"torchvision:{short.get(name, name)}", {"": shape})
    graph.name = name
    return graph
