"""ONNX Runtime's quantizers, and what it takes to get the whole model back from them."""

import hashlib
import math
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.onnx_files import copied, graphs_in, load_onnx, nodes_in, replace_all, serialized

_PER_CHANNEL_FROM = 13  # ONNX's opset
_LARGE = 1024  # elements of a weight that is worth keeping shared


class OnnxQuantizer:
    def __init__(self, graphs: Sequence[Graph], kind: str, samples: Sequence[list[Sample]]) -> None:
        """One Graph, and for int8 the samples that calibrate it."""
        (graph,), self.kind = graphs, kind
        self.exact = list(filter(_needs_float32, graph.walk()))
        self.name, self.original = graph.name, load_onnx(graph.name, graph.files()[0])
        self.feeds = [dict(zip((tensor.name for tensor in graph.inputs), each, strict=True)) for each in samples[0]]

    def quantize(self, skipped: Sequence[Node]) -> bytes:
        import onnx.inliner

        model = onnx.inliner.inline_local_functions(self.original) if self.original.functions else copied(self.original)
        results = {tensor.name for node in skipped for tensor in node.outputs}
        if self.kind == "fp16":
            results |= {tensor.name for node in self.exact for tensor in node.outputs}
            halves, kept = need("onnxruntime.transformers.float16", self.name), _named(model, results)
            before = copied(model)
            model = halves.convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
            if kept:
                _feed_in_float32(before.graph, model.graph, set(kept))
        else:
            with tempfile.TemporaryDirectory(prefix="edgemeter-") as folder:
                model = self._to_integers(model, results, os.path.join(folder, "model.onnx"))
        _share_equal_weights(model.graph)
        self._restore(model)
        return serialized(self.name, model)

    def _to_integers(self, model: Any, results: set[str], scratch: str) -> Any:
        import onnx

        if next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0) < _PER_CHANNEL_FROM:
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_FROM)
        model.ir_version = max(model.ir_version, 7)
        model = self._simplified(model, results, scratch)
        library, kept = need("onnxruntime.quantization", self.name), _named(model, results)
        # Signed weights keep to 7 bits: with 8, the sums of x86 CPUs without VNNI saturate.
        if self.kind == "dynamic":  # its integer convolution takes only unsigned weights in older releases
            signed = not any(node.op_type == "Conv" for node in nodes_in(model.graph))
            library.quantize_dynamic(
                model,
                scratch,
                weight_type=library.QuantType.QInt8 if signed else library.QuantType.QUInt8,
                per_channel=signed,
                reduce_range=signed,
                nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # what it makes of a Gemm
                extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
            )
        else:
            _make_room_for_copies(model.graph)
            feeds = iter(self.feeds)
            reader: Any = type("Reader", (library.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
            library.quantize_static(
                model, scratch, reader(), per_channel=True, reduce_range=True, nodes_to_exclude=kept
            )
        model = onnx.load_model(scratch, format="protobuf")
        _drop_float_twins(
            model.graph, {name for node in nodes_in(model.graph) if node.name in kept for name in node.input}
        )
        return model

    def _simplified(self, model: Any, results: set[str], scratch: str) -> Any:
        """With constants and batch norms folded, as the quantizer advises. Only standard ops come of that.

        For that while, `results` are outputs, so that their ops are not merged into others, and weights with several
        readers are inputs, so that no reader gets a copy of its own.
        """
        import onnx

        graph, reads = model.graph, Counter(name for node in nodes_in(model.graph) for name in node.input)
        ends = len(graph.input), len(graph.output)
        shared = (each for each in graph.initializer if reads[each.name] > 1 and math.prod(each.dims) >= _LARGE)
        graph.input.extend(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in shared)
        pinned = {name for node in graph.node for name in node.output} & results - {each.name for each in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(pinned))
        runtime = need("onnxruntime", self.name)
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.optimized_model_filepath = scratch
        runtime.InferenceSession(serialized(self.name, model), settings, ["CPUExecutionProvider"], enable_fallback=0)
        simple = onnx.load_model(scratch, format="protobuf")
        del simple.graph.input[ends[0] :], simple.graph.output[ends[1] :]
        used = {node.domain for node in nodes_in(simple.graph)} | {"", *(each.domain for each in model.opset_import)}
        replace_all(simple.opset_import, (each for each in simple.opset_import if each.domain in used))
        return simple

    def _restore(self, model: Any) -> None:
        """What describes the model, and its inputs and outputs as they were declared."""
        old = self.original
        for field in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
            setattr(model, field, getattr(old, field))
        model.graph.name, model.graph.doc_string = old.graph.name, old.graph.doc_string
        replace_all(model.metadata_props, old.metadata_props)
        replace_all(model.graph.metadata_props, old.graph.metadata_props)
        replace_all(model.graph.input, old.graph.input)
        inferred = {each.name: each for each in model.graph.output}
        replace_all(model.graph.output, (x if x.HasField("type") else inferred[x.name] for x in old.graph.output))

    @staticmethod
    def float_weights(data: bytes) -> Counter[str]:
        """The elements of the weight matrices that are still float32, by the type of op that reads them."""
        import onnx

        found, main = Counter[str](), onnx.ModelProto.FromString(data).graph
        stored = {each.name: each for graph in graphs_in(main) for each in graph.initializer}
        stored |= {node.output[0]: node.attribute[0].t for node in nodes_in(main) if node.op_type == "Constant"}
        for graph in graphs_in(main):
            for node in graph.node:
                for tensor in (stored.pop(name) for name in node.input if name in stored):
                    if tensor.data_type == onnx.TensorProto.FLOAT and sum(size > 1 for size in tensor.dims) > 1:
                        found[node.op_type + (" in a branch or loop" if graph is not main else "")] += math.prod(
                            tensor.dims
                        )
        return found


def _needs_float32(node: Node) -> bool:
    """Some exporters do arithmetic on shapes in float, and fp16 holds whole numbers only up to 2,048.

    Before opset 19, the ops that mark where a model was trained to be quantized take no fp16.
    """
    computes_shapes = node.op != Op.SHAPE and any(tensor.value is not None for tensor in node.outputs)
    return computes_shapes or node.op in (Op.QUANTIZE, Op.DEQUANTIZE)


def _named(model: Any, results: set[str]) -> list[str]:
    """Gives every node a name of its own, which is how the quantizers know it. Returns those that make `results`."""
    taken: set[str] = set()
    for node in nodes_in(model.graph):
        name = node.name or next(filter(None, node.output), node.op_type)
        node.name = name if name not in taken else f"{name}_{len(taken)}"
        taken.add(node.name)
    return [node.name for node in nodes_in(model.graph) if not results.isdisjoint(node.output)]


def _feed_in_float32(before: Any, after: Any, kept: set[str]) -> None:
    """The fp16 converter still rounds what the `kept` nodes read. Give them their weights, and each other's results."""
    from onnx import TensorProto

    stored = {each.name: each for graph in graphs_in(before) for each in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in nodes_in(before) if node.op_type == "Constant"}
    new = {node.name: node for node in nodes_in(after)}
    pairs = [(old, new[old.name]) for old in nodes_in(before) if old.name in kept and old.name in new]
    exact = {each.name: each.name for each in before.input}
    exact |= {name: now for old, node in pairs for name, now in zip(old.output, node.output, strict=True)}
    for old, node in pairs:
        for index, name in enumerate(old.input):
            if name not in exact and name in stored and stored[name].data_type == TensorProto.FLOAT:
                after.initializer.append(stored[name])
                exact[name] = after.initializer[-1].name = f"{name}/float32"
            node.input[index] = exact.get(name, node.input[index])
    for graph in graphs_in(after):
        for _ in range(2):  # a constant, and the cast that read it
            read = {name for node in nodes_in(after) for name in node.input}
            read |= {each.name for part in graphs_in(after) for each in (*part.input, *part.output)}
            for node in [n for n in graph.node if n.op_type in ("Cast", "Constant") and n.output[0] not in read]:
                graph.node.remove(node)
        for tensor in [each for each in graph.initializer if each.name not in read]:
            graph.initializer.remove(tensor)


def _make_room_for_copies(graph: Any) -> None:
    """The quantizer names its copies of a shared bias `b1`, `b2` and so on, even if other tensors have those names."""
    numbered = {name for node in nodes_in(graph) for name in node.output if name[-1:].isdigit()}
    stems = {name[:end] for name in numbered for end in range(len(name.rstrip("0123456789")), len(name))}
    stems -= {each.name for each in (*graph.input, *graph.output)}
    renamed = {each.name: f"{each.name}_copy_" for each in graph.initializer if each.name in stems}
    for each in graph.initializer:
        each.name = renamed.get(each.name, each.name)
    for node in nodes_in(graph):
        node.input[:] = [renamed.get(name, name) for name in node.input]


def _drop_float_twins(graph: Any, exact: set[str]) -> None:
    """A weight that one op reads as integers and another as floats is stored once. Skipped ops read the `exact` ones.

    Runtimes compute the floats as they load the model.
    """
    from onnx import TensorProto, helper, numpy_helper

    stored = {each.name: each for each in graph.initializer}
    for name, tensor in list(stored.items()):
        parts = [stored.get(f"{name}_{part}") for part in ("quantized", "scale", "zero_point")]
        if name in exact or math.prod(tensor.dims) < _LARGE or any(part is None for part in parts):
            continue
        floats = numpy_helper.to_array(tensor)
        integers, scale, zero = (numpy_helper.to_array(part).astype(np.float32) for part in parts if part)
        fits = integers.shape == floats.shape and scale.size in (1, floats.shape[-1])
        if fits and np.abs((integers - zero) * scale - floats).max() <= scale.max():
            graph.initializer.remove(tensor)
            graph.node.extend(
                [
                    helper.make_node("Cast", [f"{name}_quantized"], [f"{name}/steps"], to=TensorProto.FLOAT),
                    helper.make_node("Cast", [f"{name}_zero_point"], [f"{name}/zero"], to=TensorProto.FLOAT),
                    helper.make_node("Sub", [f"{name}/steps", f"{name}/zero"], [f"{name}/centred"]),
                    helper.make_node("Mul", [f"{name}/centred", f"{name}_scale"], [name]),
                ]
            )


def _share_equal_weights(main: Any) -> None:
    """The quantizers give each branch its own copy of a weight that the branches shared."""
    places: dict[bytes, list[tuple[Any, Any]]] = {}
    for graph in graphs_in(main):
        results = {each.name for each in graph.output}
        for tensor in (each for each in graph.initializer if each.raw_data and each.name not in results):
            if math.prod(tensor.dims) >= _LARGE:
                key = hashlib.sha256(f"{tensor.data_type}{tensor.dims}".encode() + tensor.raw_data).digest()
                places.setdefault(key, []).append((graph, tensor))
    for key, copies in places.items():
        if len(copies) > 1:
            kept = copied(copies[0][1])
            kept.name = f"{kept.name}_{key.hex()[:6]}"
            for graph, tensor in copies:
                for node in nodes_in(graph):
                    node.input[:] = [kept.name if name == tensor.name else name for name in node.input]
                graph.initializer.remove(tensor)
            main.initializer.append(kept)
