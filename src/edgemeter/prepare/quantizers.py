"""LiteRT's and ONNX Runtime's own quantizers, behind one signature."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.extras import need, quietly
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.onnx_files import load_onnx, serialized
from edgemeter.records.errors import EdgemeterError, brief

KINDS = ("int8", "fp16", "dynamic")

_SIGNATURE = "serving_default"
_PER_CHANNEL_FROM = 13  # ONNX's opset


def matcher(patterns: Sequence[str]) -> Callable[[str], list[str]]:
    """The patterns that a name meets: each is a name, a scope or a glob."""
    return lambda name: [
        p for p in patterns if name == p or name.startswith(f"{p.rstrip('/')}/") or fnmatchcase(name, p)
    ]


def skipped_nodes(graph: Graph, patterns: Sequence[str]) -> list[Node]:
    """By an op's name or type, or by the name of one of its results or weights."""
    meets, used, found = matcher(patterns), set(), []
    types = {pattern.lower(): pattern for pattern in patterns}
    for node in graph.walk():
        tensors = [*node.outputs, *(tensor for tensor in node.inputs if tensor.constant)]
        names = [
            part for name in (node.name, *(tensor.name for tensor in tensors)) for part in (name, *name.split(";"))
        ]
        met = [p for name in names for p in meets(name)] + [
            types[k] for k in (node.op, node.source_op.lower()) if k in types
        ]
        used.update(met)
        found += [node] * bool(met)
    for pattern in (pattern for pattern in patterns if pattern not in used):
        raise EdgemeterError(
            graph.name, f"--skip {pattern} matches no op", "Give an op's name, scope or type, or a glob"
        )
    return found


def is_quantized(graph: Graph) -> bool:
    return any(
        tensor.constant and tensor.dtype in ("int8", "uint8", "int4") and tensor.size > 16
        for node in graph.walk()
        for tensor in node.inputs
    )


def remarks(before: Graph, after: Graph, kind: str, skipped: list[Node]) -> list[str]:
    found = [f"{len(skipped)} op{'s' * (len(skipped) > 1)} left in float"] * bool(skipped)
    if kind != "fp16" and not is_quantized(after):
        found.append("the quantizer found no weights that it could take")
    if any(
        old.dtype != new.dtype
        for old, new in zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True)
    ):
        found.append("inputs or outputs are integers now: real = scale * (stored - zero point)")
    return found


def quantize(graph: Graph, kind: str, samples: list[Sample], skipped: list[Node], scratch: str) -> bytes:
    """`samples` calibrate int8. `scratch` is a free path."""
    try:
        with quietly():
            if graph.format == "tflite":
                return _tflite(graph, kind, samples, skipped)
            return _onnx(graph, kind, samples, skipped, scratch)
    except (EdgemeterError, OSError):
        raise
    except Exception as error:  # both raise what they meet
        cause = f"the quantizer failed ({brief(error, 200)})"
        raise EdgemeterError(
            graph.name, cause, "Leave the op that it names out with --skip, or try another --to"
        ) from error


def _tflite(graph: Graph, kind: str, samples: list[Sample], skipped: list[Node]) -> bytes:
    library, recipes = need("litert_quantizer.quantizer", graph.name), need("litert_quantizer.recipe", graph.name)
    every = need("litert_quantizer.qtyping", graph.name).TFLOperationName.ALL_SUPPORTED
    data, keys = _with_signature(Path(graph.files()[0]).read_bytes(), graph)
    quantizer = library.Quantizer(bytearray(data))
    if kind == "fp16":
        quantizer.add_weight_only_config(".*", every, 16, algorithm_key="float_casting")
    else:
        quantizer.load_quantization_recipe(recipes.static_wi8_ai8() if kind == "int8" else recipes.dynamic_wi8_afp32())
    if skipped:
        names = "|".join(re.escape(tensor.name) for node in skipped for tensor in node.outputs)
        quantizer.update_quantization_recipe(f"^({names});?$", every, algorithm_key="no_quantize")
    ranges = None
    if kind == "int8":
        feeds = [dict(zip(keys, sample, strict=True)) for sample in samples]
        # Its default, a slow moving average, keeps little more than the first sample's ranges.
        calibrator = need("litert_quantizer.calibrator", graph.name).Calibrator(
            data, num_threads=1, qsv_update_func=_widest
        )
        recipe = need("litert_quantizer.recipe_manager", graph.name).RecipeManager()
        recipe.load_quantization_recipe(quantizer.get_quantization_recipe())
        calibrator.calibrate({graph.signature or _SIGNATURE: feeds}, recipe)
        ranges = calibrator.get_model_qsvs()
    return bytes(quantizer.quantize(ranges).quantized_model)


def _widest(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return new | {"min": np.minimum(old["min"], new["min"]), "max": np.maximum(old["max"], new["max"])} if old else new


def _with_signature(data: bytes, graph: Graph) -> tuple[bytes, list[str]]:
    """Calibration goes through a signature. Returns the model with one, and its key for each input."""
    from ai_edge_litert import schema_py_generated as schema
    from flatbuffers import Builder

    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for signature in model.signatureDefs or ():
        if signature.signatureKey.decode() == graph.signature:
            keys = {entry.tensorIndex: entry.name.decode() for entry in signature.inputs}
            return data, [keys[tensor.slot] for tensor in graph.inputs]
    signature = schema.SignatureDefT()
    signature.signatureKey, signature.inputs, signature.outputs = _SIGNATURE, [], []
    for entries, tensors in ((signature.inputs, graph.inputs), (signature.outputs, graph.outputs)):
        for tensor in tensors:
            entries.append(entry := schema.TensorMapT())
            entry.name, entry.tensorIndex = tensor.name or f"tensor_{tensor.slot}", tensor.slot
    model.signatureDefs, builder = [signature], Builder(len(data))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()), [entry.name for entry in signature.inputs]


def _onnx(graph: Graph, kind: str, samples: list[Sample], skipped: list[Node], scratch: str) -> bytes:
    import onnx

    model = load_onnx(graph.name, graph.files()[0])
    results = {tensor.name for node in skipped for tensor in node.outputs}
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    kept = [node.name for node in model.graph.node if not results.isdisjoint(node.output)]
    if kind == "fp16":
        halves = need("onnxruntime.transformers.float16", graph.name)
        return serialized(graph.name, halves.convert_float_to_float16(model, keep_io_types=True, node_block_list=kept))
    if next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0) < _PER_CHANNEL_FROM:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_FROM)
        model.ir_version = max(model.ir_version, 7)
    model = _simplified(graph.name, model, scratch) if not kept else model
    library = need("onnxruntime.quantization", graph.name)
    # Signed weights keep to 7 bits: with 8, the sums of x86 CPUs without VNNI saturate.
    if kind == "dynamic":  # its integer convolution takes only unsigned weights in older releases
        signed = not any(node.op_type == "Conv" for node in model.graph.node)
        weights = library.QuantType.QInt8 if signed else library.QuantType.QUInt8
        library.quantize_dynamic(
            model, scratch, weight_type=weights, per_channel=signed, reduce_range=signed, nodes_to_exclude=kept
        )
    else:
        feeds = (dict(zip((tensor.name for tensor in graph.inputs), sample, strict=True)) for sample in samples)
        reader: Any = type("Reader", (library.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
        library.quantize_static(model, scratch, reader(), per_channel=True, reduce_range=True, nodes_to_exclude=kept)
    return serialized(graph.name, onnx.load_model(scratch, format="protobuf"))


def _simplified(subject: str, model: Any, scratch: str) -> Any:
    """With constants and batch norms folded, as the quantizer advises. Only standard ops come of that."""
    import onnx

    runtime = need("onnxruntime", subject)
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = scratch
    runtime.InferenceSession(serialized(subject, model), settings, ["CPUExecutionProvider"])
    simple = onnx.load_model(scratch, format="protobuf")
    used = {node.domain for node in simple.graph.node} | {"", *(each.domain for each in model.opset_import)}
    opsets = [
        onnx.helper.make_opsetid(each.domain, each.version) for each in simple.opset_import if each.domain in used
    ]
    simple.ClearField("opset_import")
    simple.opset_import.extend(opsets)
    return simple
