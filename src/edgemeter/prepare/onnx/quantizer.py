"""ONNX Runtime's quantizers."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.onnx.files import copied, graphs_in, load_onnx, nodes_in, replace_all, serialized
from edgemeter.prepare.onnx.repairs import (
    LARGE,
    drop_float_twins,
    ends_of_products,
    feed_in_float32,
    feed_unrounded,
    flatten_biases,
    make_room_for_copies,
    rename_weights,
    share_equal_weights,
    shield_float_weights,
)
from edgemeter.prepare.quantization.calibration import CLIPPING_SAMPLES, Range, clipped, is_mask
from edgemeter.prepare.quantization.quantizer import Quantizer, Recipe
from edgemeter.records.scratch import ScratchFolder

_PER_CHANNEL_FROM = 13  # ONNX's opset
_FILTERS = ("NonZero", "Compress", "NonMaxSuppression")  # which may keep nothing
_HEAVY = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def _lacks_vnni() -> bool:
    """On such an x86 CPU, the sums of ONNX Runtime's 8-bit products saturate."""
    with suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text()
        return "sse2" in flags and "vnni" not in flags
    return False


class OnnxQuantizer(Quantizer):
    takes_float16 = False
    calibrates_branches = True
    slow_when_dynamic = ("conv",)

    def __init__(self, graphs: Sequence[Graph], recipe: Recipe, samples: Sequence[list[Sample]], notes: list[str]):
        (graph,) = graphs
        self.kind = recipe.kind
        self.is_reduced = recipe.weight_bits == 7
        if recipe.weight_bits is None and self.kind in ("int8", "dynamic") and _lacks_vnni():
            notes.append("weights have 7 bits, since this CPU's sums overflow with 8; for ARM, give --weight-bits 8")
            self.is_reduced = True
        self.exact = list(filter(_needs_float32, graph.walk()))
        self.name = graph.name
        self.original = load_onnx(graph.name, graph.files()[0])
        self.feeds = [dict(zip((tensor.name for tensor in graph.inputs), each, strict=True)) for each in samples[0]]
        self.names = {tensor.name for node in graph.walk() for tensor in node.outputs}
        self._empty: set[str] = set()  # tensors that had no elements in some run
        self._prepared: tuple[set[str], Any, dict[str, dict[str, Range]]] | None = None  # for the same pinned results

    def quantize(self, skipped: Sequence[Node], layers: Sequence[Node] = (), calibration: str = "minmax") -> bytes:
        pinned = {tensor.name for node in skipped for tensor in node.outputs}
        results = pinned | {tensor.name for node in layers for tensor in node.outputs}
        if self.kind == "fp16":
            results |= {tensor.name for node in self.exact for tensor in node.outputs}
            model = self._inlined()
            halves = need("onnxruntime.transformers.float16", self.name)
            kept = _named(model, results)
            before = copied(model)
            model = halves.convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
            if kept:
                feed_in_float32(before.graph, model.graph, set(kept))
        elif self.kind == "int4":
            model = self._to_four_bits(self._inlined(), results)
        else:
            with ScratchFolder() as folder:
                model = self._to_integers(pinned, results, calibration, os.path.join(folder, "model.onnx"))
        share_equal_weights(model.graph)
        self._restore(model)
        return serialized(self.name, model)

    def _inlined(self) -> Any:
        """A copy of the original, with its functions written out."""
        import onnx.inliner

        return onnx.inliner.inline_local_functions(self.original) if self.original.functions else copied(self.original)

    def _to_four_bits(self, model: Any, results: set[str]) -> Any:
        """In blocks of 32 weights, which are multiplied in integers. Only a MatMul's are taken."""
        need("onnx_ir", self.name)
        quantizer = need("onnxruntime.quantization.matmul_nbits_quantizer", self.name).MatMulNBitsQuantizer(
            model, block_size=32, is_symmetric=True, accuracy_level=4, nodes_to_exclude=_named(model, results)
        )
        quantizer.process()
        return quantizer.model.model

    def _to_integers(self, pinned: set[str], results: set[str], calibration: str, scratch: str) -> Any:
        import onnx

        if self._prepared is None or self._prepared[0] != pinned:
            model = self._inlined()
            if next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0) < _PER_CHANNEL_FROM:
                model = onnx.version_converter.convert_version(model, _PER_CHANNEL_FROM)
            model.ir_version = max(model.ir_version, 7)
            self._prepared = pinned, self._simplified(model, pinned, scratch), {}
        model = copied(self._prepared[1])
        library = need("onnxruntime.quantization", self.name)
        results = set(results)
        for node in model.graph.node[::-1]:  # an op that simplifying made belongs with the op that reads it
            results.update(() if results.isdisjoint(node.output) else set(node.input) - self.names)
        kept = _named(model, results)
        if self.kind == "dynamic":
            library.quantize_dynamic(
                model,
                scratch,
                weight_type=library.QuantType.QInt8,
                per_channel=True,
                reduce_range=self.is_reduced,
                nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # what it makes of a Gemm
                extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            model = onnx.load_model(scratch, format="protobuf")
        else:
            model = self._to_qdq(model, self._ranges(calibration), kept)
        drop_float_twins(
            model.graph, {name for node in nodes_in(model.graph) if node.name in kept for name in node.input}
        )
        return model

    def _to_qdq(self, model: Any, ranges: dict[str, Range], kept: list[str]) -> Any:
        """As `quantize_static` does once it has calibrated. Unsigned activations get integer kernels on every CPU."""
        import onnx

        library = need("onnxruntime.quantization", self.name)
        masks = {name for name, ends in ranges.items() if is_mask(*ends)}
        kept += (node.name for node in model.graph.node if not masks.isdisjoint((*node.input, *node.output)))
        ends = {
            name: tuple(np.array(x * (name not in masks), np.float32) for x in np.nan_to_num(own))
            for name, own in ranges.items()
        }
        kept += _on_empty_tensors(model, self._empty)
        kept += ends_of_products(model.graph, set(kept))
        clamped = {x.output[0] for x in model.graph.node if x.op_type in ("Relu", "Clip") and x.name not in kept}
        make_room_for_copies(model.graph)
        ops = [*library.registry.QLinearOpsRegistry, *library.registry.QDQRegistry]
        quantizer = library.QDQQuantizer(
            onnx.shape_inference.infer_shapes(model),
            per_channel=True,
            reduce_range=self.is_reduced,
            weight_qType=library.QuantType.QInt8,
            activation_qType=library.QuantType.QUInt8,
            tensors_range=library.calibrate.TensorsData(library.CalibrationMethod.MinMax, ends),
            nodes_to_quantize=[],
            nodes_to_exclude=kept,
            op_types_to_quantize=ops,
            extra_options={},
        )
        model = quantizer.quantize_model()
        feed_unrounded(model.graph, set(kept), ops, clamped)
        shield_float_weights(model.graph, set(kept))
        return model

    def _ranges(self, calibration: str) -> dict[str, Range]:
        assert self._prepared
        known = self._prepared[2]
        if not known:
            widest = known.setdefault("minmax", {})
            for tensors in self._runs(self.feeds):
                for name, array in tensors.items():
                    self._empty.update(() if array.size else [name])
                    low, high = widest.get(name, (0.0, 0.0))
                    widest[name] = float(np.nanmin(array, initial=low)), float(np.nanmax(array, initial=high))
        if calibration not in known:
            known[calibration] = clipped(known["minmax"], self._runs(self.feeds[:CLIPPING_SAMPLES]), calibration)
        return known[calibration]

    def _runs(self, feeds: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Every float tensor of the main graph, on each feed."""
        import onnx

        assert self._prepared
        model = copied(self._prepared[1])
        runtime = need("onnxruntime", self.name)
        inner = {name for node in model.graph.node for name in node.output if name} - {
            x.name for x in model.graph.output
        }
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(serialized(self.name, model), settings, ["CPUExecutionProvider"])
        for feed in feeds:
            found = feed | dict(zip((each.name for each in model.graph.output), session.run(None, feed), strict=True))
            yield {name: x for name, x in found.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}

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
        runtime = need("onnxruntime", self.name)
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.optimized_model_filepath = scratch
        runtime.InferenceSession(serialized(self.name, model), settings, ["CPUExecutionProvider"], enable_fallback=0)
        simple = onnx.load_model(scratch, format="protobuf")
        del simple.graph.input[ends[0] :], simple.graph.output[ends[1] :]
        # The runtime would give these names again when it loads the result, and then refuse it.
        rename_weights(
            simple.graph,
            {
                x.name: f"{x.name}/saved"
                for x in simple.graph.initializer
                if x.name[:5] == "gemm_" and x.name not in reads
            },
        )
        used = {node.domain for node in nodes_in(simple.graph)} | {"", *(opset.domain for opset in model.opset_import)}
        flatten_biases(simple.graph)
        replace_all(simple.opset_import, (opset for opset in simple.opset_import if opset.domain in used))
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

        found = Counter[str]()
        main = onnx.ModelProto.FromString(data).graph
        stored = {tensor.name: tensor for graph in graphs_in(main) for tensor in graph.initializer}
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


def _on_empty_tensors(model: Any, seen_empty: set[str]) -> list[str]:
    """ONNX Runtime's 8-bit elementwise ops crash on a tensor with no elements, when they have several threads.

    These are the ops that met one, and the light ones that could: those on what a filter kept.
    """
    import onnx

    graph = model.graph
    picked: set[str] = set()
    if any(node.op_type in _FILTERS for node in graph.node):
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        free = {dim.dim_param for each in graph.input for dim in each.type.tensor_type.shape.dim if dim.dim_param}
        types = ((each.name, each.type.tensor_type) for each in (*inferred.value_info, *inferred.output))
        sized = {
            name
            for name, tensor in types
            if tensor.HasField("shape") and all(dim.dim_value or dim.dim_param in free for dim in tensor.shape.dim)
        }
        for node in graph.node:
            if node.op_type in _FILTERS or not picked.isdisjoint(node.input):
                picked.update(set(node.output) - sized)
    return [
        node.name
        for node in graph.node
        if not (seen_empty if node.op_type in _HEAVY else seen_empty | picked).isdisjoint((*node.input, *node.output))
    ]


def _named(model: Any, results: set[str]) -> list[str]:
    """Gives every node a name of its own, which is how the quantizers know it. Returns those that make `results`."""
    taken: set[str] = set()
    for node in nodes_in(model.graph):
        name = node.name or next(filter(None, node.output), node.op_type)
        node.name = name if name not in taken else f"{name}_{len(taken)}"
        taken.add(node.name)
    return [node.name for node in nodes_in(model.graph) if not results.isdisjoint(node.output)]
