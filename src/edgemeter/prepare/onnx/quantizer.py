"""ONNX Runtime's quantizers."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.graph.model import Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.onnx.files import (
    copied,
    graphs_in,
    inferred_graph,
    load_onnx,
    nodes_in,
    replace_all,
    serialized,
    sort_nodes,
)
from edgemeter.prepare.onnx.float_model import OnnxFloatModel
from edgemeter.prepare.onnx.mending import (
    drop_float_twins,
    ends_of_products,
    feed_in_float32,
    feed_unrounded,
    make_room_for_copies,
    share_equal_weights,
    shield_float_weights,
)
from edgemeter.prepare.onnx.weights_only import narrow_weights
from edgemeter.prepare.quantization.calibration import is_mask
from edgemeter.prepare.quantization.quantizer import Plan, Quantizer, Work
from edgemeter.prepare.quantization.steps import STATIC

_SIXTEEN_BITS_FROM = 21  # ONNX's opset. Before it, they take ONNX Runtime's own ops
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
    scales_each_row = False

    def __init__(self, work: Work):
        (graph,) = work.graphs
        self.work = work
        self.is_reduced = work.weight_bits == 7
        if work.weight_bits is None and work.kind in ("int8", "dynamic") and _lacks_vnni():
            note = "weights have 7 bits, since this CPU's sums overflow with 8; for ARM, give --weight-bits 8"
            work.notes.append(note)
            self.is_reduced = True
        self.levels = 64 if self.is_reduced else 127
        self.exact = list(filter(_needs_float32, graph.walk()))
        self.name = graph.name
        self.original = load_onnx(graph.name, graph.files()[0])

    @cached_property
    def model(self) -> OnnxFloatModel:
        return OnnxFloatModel(self._inlined(), self.work)

    def quantize(self, plan: Plan) -> bytes:
        results = {name for _, name in plan.steps}
        if plan.kind == "fp16":
            results |= {tensor.name for node in self.exact for tensor in node.outputs}
            model = self._inlined()
            halves = need("onnxruntime.transformers.float16", self.name)
            kept = _named(model, results)
            before = copied(model)
            model = halves.convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
            if kept:
                feed_in_float32(before.graph, model.graph, set(kept))
        elif plan.kind == "int4":
            model = self._to_four_bits(self._inlined(), results)
        else:
            model = self._to_integers(plan)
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

    def _to_integers(self, plan: Plan) -> Any:
        """Each kind's quantizer takes the ops that are of that kind, and leaves the others."""
        model = self.model.edited(plan.edits)
        _named(model, set())
        steps = {node.name: _step_of(node, plan) for node in nodes_in(model.graph)}
        if plan.kind in STATIC:
            model = self._to_qdq(model, plan, steps)
        if dynamic := {name for name, step in steps.items() if step == "dynamic"}:
            model = self._to_dynamic(model, dynamic)
        narrow_weights(model.graph, {name for name, step in steps.items() if step == "weights"}, self.levels)
        in_float = (node for node in nodes_in(model.graph) if steps.get(node.name) == "float")
        drop_float_twins(model.graph, {name for node in in_float for name in node.input})
        return model

    def _to_dynamic(self, model: Any, chosen: Collection[str]) -> Any:
        """As `quantize_dynamic` does, without its round trips through files."""
        import onnx

        library = need("onnxruntime.quantization", self.name)
        _named(model, set())
        sort_nodes(model.graph)
        kept = {node.name for node in nodes_in(model.graph)}.difference(chosen)
        _retype(model, kept, "Gemm", "KeptGemm")  # the quantizer would split every Gemm in two
        quantizer = library.onnx_quantizer.ONNXQuantizer(
            self._with_shapes(model),
            per_channel=True,
            reduce_range=self.is_reduced,
            mode=library.quant_utils.QuantizationMode.IntegerOps,
            static=False,
            weight_qType=library.QuantType.QInt8,
            activation_qType=library.QuantType.QUInt8,
            tensors_range=None,
            nodes_to_quantize=[],
            nodes_to_exclude=list(kept),
            op_types_to_quantize=list(library.registry.IntegerOpsRegistry),
            extra_options={
                "EnableSubgraph": True,
                "MatMulConstBOnly": True,
                "DefaultTensorType": onnx.TensorProto.FLOAT,
            },
        )
        model = quantizer.quantize_model()
        sort_nodes(model.graph)
        _retype(model, kept, "KeptGemm", "Gemm")
        return model

    def _to_qdq(self, model: Any, plan: Plan, steps: dict[str, str]) -> Any:
        """As `quantize_static` does once it has calibrated. Unsigned activations get integer kernels on every CPU."""
        library = need("onnxruntime.quantization", self.name)
        sort_nodes(model.graph)
        masks = {name for (_, name), ends in plan.ranges.items() if is_mask(*ends)}
        kept = [name for name, step in steps.items() if step not in STATIC]
        kept += (node.name for node in model.graph.node if not masks.isdisjoint((*node.input, *node.output)))
        ends = {
            name: tuple(np.array(x * (name not in masks), np.float32) for x in np.nan_to_num(own))
            for (_, name), own in plan.ranges.items()
        }
        kept += _on_empty_tensors(model, {name for _, name in plan.empty})
        kept += ends_of_products(model.graph, set(kept))
        clamped = {x.output[0] for x in model.graph.node if x.op_type in ("Relu", "Clip") and x.name not in kept}
        make_room_for_copies(model.graph)
        ops = [*library.registry.QLinearOpsRegistry, *library.registry.QDQRegistry]
        model = self._with_shapes(model)
        wide = {name for name, step in steps.items() if step == "int16"}.difference(kept)
        quantizer = library.QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=self.is_reduced,
            weight_qType=library.QuantType.QInt8,
            activation_qType=library.QuantType.QUInt16 if plan.kind == "int16" else library.QuantType.QUInt8,
            tensors_range=library.calibrate.TensorsData(library.CalibrationMethod.MinMax, ends),
            nodes_to_quantize=[],
            nodes_to_exclude=kept,
            op_types_to_quantize=ops,
            extra_options=self._sixteen_bits(model, plan.kind, wide, ends) if wide else {},
        )
        model = quantizer.quantize_model()
        feed_unrounded(model.graph, set(kept), ops, clamped)
        shield_float_weights(model.graph, set(kept))
        return model

    def _with_shapes(self, model: Any) -> Any:
        """Marked so that the quantizers do not infer them again, for which they would save and load every weight."""
        inferred = inferred_graph(model)
        for field in ("node", "value_info", "output"):
            replace_all(getattr(model.graph, field), getattr(inferred, field))
        need("onnxruntime.quantization.quant_utils", self.name).add_infer_metadata(model)
        return model

    def _sixteen_bits(self, model: Any, kind: str, nodes: Collection[str], ranged: Collection[str]) -> dict[str, Any]:
        """The quantizer's options. Among 8-bit ops, the runtime's helper for NPUs finds where to convert."""
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        options: dict[str, Any] = {"UseQDQContribOps": opset < _SIXTEEN_BITS_FROM}
        if kind == "int16":
            return options
        library = need("onnxruntime.quantization", self.name)
        mixing = need("onnxruntime.quantization.execution_providers.qnn.mixed_precision_overrides_utils", self.name)
        results = (name for node in model.graph.node if node.name in nodes for name in node.output if name in ranged)
        overrides = mixing.TensorQuantOverridesHelper({x: [{"quant_type": library.QuantType.QUInt16}] for x in results})
        fixer = mixing.MixedPrecisionTensorQuantOverridesFixer.create_from_model(
            overrides, model, library.QuantType.QUInt8
        )
        fixer.apply(library.QuantType.QUInt8, default_activation_symmetric=False)
        return options | {"TensorQuantOverrides": overrides.get_dict()}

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


def _step_of(node: Any, plan: Plan) -> str:
    return next((plan.steps[None, name] for name in node.output if (None, name) in plan.steps), plan.kind)


def _retype(model: Any, names: Collection[str], old: str, new: str) -> None:
    for node in nodes_in(model.graph):
        if node.name in names and node.op_type == old:
            node.op_type = new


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
    graph = model.graph
    picked: set[str] = set()
    if any(node.op_type in _FILTERS for node in graph.node):
        inferred = inferred_graph(model, data_prop=True)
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
