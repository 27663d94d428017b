"""An ONNX model, simplified as ONNX Runtime's quantizers take it."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.onnx.files import LARGE, copied, graphs_in, nodes_in, replace_all, serialized
from edgemeter.prepare.onnx.mending import flatten_biases, rename_weights
from edgemeter.prepare.quantization.quantizer import Work
from edgemeter.prepare.repair.float_model import Disturbed, Edits, FloatModel, Key, factor_key, key_of
from edgemeter.records.scratch import ScratchFolder

_PER_CHANNEL_FROM = 13  # ONNX's opset


class OnnxFloatModel(FloatModel):
    def __init__(self, model: Any, work: Work) -> None:
        """`model` is used up."""
        import onnx

        self._work = work
        self._name = work.graphs[0].name
        self._inputs = [tensor.name for tensor in work.graphs[0].inputs]
        if next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0) < _PER_CHANNEL_FROM:
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_FROM)
        model.ir_version = max(model.ir_version, 7)
        with ScratchFolder() as folder:
            pinned = {tensor.name for node in work.skipped for tensor in node.outputs}
            self._model = self._simplified(model, pinned, os.path.join(folder, "model.onnx"))
        self._stored = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._protos = {name: copied(node) for node in self._model.graph.node for name in node.output}

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        return self._work.read(serialized(self._name, self._model))

    def _simplified(self, model: Any, results: set[str], scratch: str) -> Any:
        """With constants and batch norms folded, as the quantizer advises. Only standard ops come of that.

        For that while, `results` are outputs, so that their ops are not merged into others, and weights with several
        readers are inputs, so that no reader gets a copy of its own.
        """
        import onnx

        graph = model.graph
        reads = Counter(name for node in nodes_in(model.graph) for name in node.input)
        ends = len(graph.input), len(graph.output)
        shared = (tensor for tensor in graph.initializer if reads[tensor.name] > 1 and math.prod(tensor.dims) >= LARGE)
        graph.input.extend(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in shared)
        pinned = {name for node in graph.node for name in node.output} & results - {each.name for each in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(pinned))
        self._session(model, "ORT_ENABLE_BASIC", scratch)
        simple = onnx.load_model(scratch, format="protobuf")
        del simple.graph.input[ends[0] :], simple.graph.output[ends[1] :]
        # The runtime would give these names again when it loads the result, and then refuse it.
        made = (each.name for each in simple.graph.initializer if each.name[:5] == "gemm_" and each.name not in reads)
        rename_weights(simple.graph, {name: f"{name}/saved" for name in made})
        used = {node.domain for node in nodes_in(simple.graph)} | {"", *(opset.domain for opset in model.opset_import)}
        flatten_biases(simple.graph)
        replace_all(simple.opset_import, (opset for opset in simple.opset_import if opset.domain in used))
        return simple

    def _session(self, model: Any, level: str, optimized: str = "") -> Any:
        runtime = need("onnxruntime", self._name)
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
        settings.optimized_model_filepath = optimized
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        data = serialized(self._name, model)
        return runtime.InferenceSession(data, settings, ["CPUExecutionProvider"], enable_fallback=0)

    def weight(self, tensor: Tensor) -> Array | None:
        from onnx import TensorProto, numpy_helper

        stored = self._stored.get(tensor.name)
        return numpy_helper.to_array(stored) if stored and stored.data_type == TensorProto.FLOAT else None

    def weight_axes(self, node: Node) -> tuple[int, int] | None:
        from onnx import helper

        proto = self._protos[node.outputs[0].name]
        settings = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
        if proto.domain not in ("", "ai.onnx") or proto.op_type not in ("Conv", "Gemm", "MatMul"):
            return None
        if proto.op_type == "Conv":
            return 0, 1
        if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
            return None
        return None if len(node.inputs[1].dims) != 2 else (0, 1) if settings.get("transB") else (1, 0)

    def runs(self, samples: Sequence[Sample]) -> Iterator[Mapping[Key, Array]]:
        import onnx

        model = copied(self._model)
        inner = set(filter(None, self._protos)) - {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
        names = [each.name for each in model.graph.output]
        session = self._session(model, "ORT_DISABLE_ALL")
        for sample in samples:
            found = dict(zip(self._inputs, sample, strict=True))
            found.update(zip(names, session.run(None, found), strict=True))
            yield {(None, name): x for name, x in found.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}

    def edited(self, edits: Edits) -> Any:
        """A copy."""
        from onnx import helper, numpy_helper

        model = copied(self._model)
        graph = model.graph
        protos = {name: node for node in graph.node for name in node.output}
        reads = Counter(name for node in nodes_in(graph) for name in node.input)
        reads.update(each.name for inner in graphs_in(graph) for each in inner.output)
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for (node, tensor), values in edits.weights.items():
            proto = protos[node.outputs[0].name]
            if reads[tensor.name] == 1:
                stored[tensor.name].CopyFrom(numpy_helper.from_array(values, tensor.name))
            else:
                reads[tensor.name] -= 1
                graph.initializer.append(numpy_helper.from_array(values, own := f"{proto.output[0]}/{tensor.name}"))
                proto.input[:] = [own if name == tensor.name else name for name in proto.input]
        for readers, factors in edits.factors.items():
            _, result = factor_key(readers)
            graph.initializer.append(numpy_helper.from_array(factors, f"{result}/factors"))
            operands = [readers[0].inputs[0].name, f"{result}/factors"]
            graph.node.append(helper.make_node("Mul", operands, [result], result))
            for node in readers:
                protos[node.outputs[0].name].input[0] = result
        return model

    def disturbed(self, edits: Edits, tensors: Sequence[Tensor]) -> Disturbed:
        from onnx import TensorProto, helper

        model = self.edited(edits)
        graph = model.graph
        protos = {name: node for node in graph.node for name in node.output}
        names = {key_of(tensor): f"{tensor.name}/noise" for tensor in tensors}
        for (_, name), noise in names.items():
            proto = protos[name]
            proto.output[list(proto.output).index(name)] = f"{name}/clean"
            graph.input.append(helper.make_tensor_value_info(noise, TensorProto.FLOAT, None))
            graph.node.append(helper.make_node("Add", [f"{name}/clean", noise], [name]))
        session = self._session(model, "ORT_ENABLE_ALL")
        silence = dict.fromkeys(names.values(), np.zeros((), np.float32))

        def run(sample: Sample, noises: Mapping[Key, Array]) -> Sample:
            feed = dict(zip(self._inputs, sample, strict=True)) | silence | {names[k]: x for k, x in noises.items()}
            return list(session.run(None, feed))

        return run
