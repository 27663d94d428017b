"""Mending what ONNX Runtime's quantizers do to shared weights and to the ops that they leave alone."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Container
from typing import Any

import numpy as np

from edgemeter.prepare.onnx.files import LARGE, copied, graphs_in, nodes_in, replace_all

_PRODUCTS = ("MatMul", "Gemm")  # whose integer kernels can give floats


def feed_in_float32(before: Any, after: Any, kept: set[str]) -> None:
    """The fp16 converter still rounds what the `kept` nodes read. Give them their weights, and each other's results."""
    from onnx import TensorProto

    stored = {tensor.name: tensor for graph in graphs_in(before) for tensor in graph.initializer}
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
        for tensor in [tensor for tensor in graph.initializer if tensor.name not in read]:
            graph.initializer.remove(tensor)


def flatten_biases(graph: Any) -> None:
    """The quantizer takes only a Gemm's bias that has one value for each column. It also takes no `beta`.

    Any other bias becomes such a one, or a sum.
    """
    from onnx import helper, numpy_helper

    stored = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Gemm" or len(node.input) < 3 or not {*node.input[1:]} <= stored.keys():
            continue
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        columns = stored[node.input[1]].dims[0 if settings.get("transB") else 1]
        bias = numpy_helper.to_array(stored[node.input[2]])
        name = f"{node.output[0]}/bias"
        if bias.shape == (columns,) and settings.get("beta", 1) == 1:
            continue
        bias = bias * bias.dtype.type(settings.get("beta", 1))
        replace_all(node.attribute, (attribute for attribute in node.attribute if attribute.name != "beta"))
        if bias.ndim < 2 or len(bias) == 1:
            graph.initializer.append(numpy_helper.from_array(np.broadcast_to(bias.ravel(), columns).copy(), name))
            node.input[2] = name
        else:
            graph.initializer.append(numpy_helper.from_array(bias, name))
            result = node.output[0]
            node.output[0] = f"{node.output[0]}/product"
            del node.input[2]
            graph.node.insert(index + 1, helper.make_node("Add", [node.output[0], name], [result], f"{name}_add"))


def make_room_for_copies(graph: Any) -> None:
    """The quantizer names its copies of a shared bias `b1`, `b2` and so on, even if other tensors have those names."""
    numbered = {name for node in nodes_in(graph) for name in node.output if name[-1:].isdigit()}
    stems = {name[:end] for name in numbered for end in range(len(name.rstrip("0123456789")), len(name))}
    stems -= {each.name for each in (*graph.input, *graph.output)}
    rename_weights(graph, {tensor.name: f"{tensor.name}_copy_" for tensor in graph.initializer if tensor.name in stems})


def rename_weights(graph: Any, renamed: dict[str, str]) -> None:
    for tensor in graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in nodes_in(graph):
        node.input[:] = [renamed.get(name, name) for name in node.input]


def drop_float_twins(graph: Any, exact: set[str]) -> None:
    """A weight that one op reads as integers and another as floats is stored once. Skipped ops read the `exact` ones.

    Runtimes compute the floats as they load the model.
    """
    from onnx import TensorProto, helper, numpy_helper

    stored = {tensor.name: tensor for tensor in graph.initializer}
    for name, tensor in list(stored.items()):
        parts = [stored.get(f"{name}_{part}") for part in ("quantized", "scale", "zero_point")]
        if name in exact or math.prod(tensor.dims) < LARGE or any(part is None for part in parts):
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


def share_equal_weights(main: Any) -> None:
    """The quantizers give each branch its own copy of a weight that the branches shared."""
    places: dict[bytes, list[tuple[Any, Any]]] = {}
    for graph in graphs_in(main):
        results = {each.name for each in graph.output}
        for tensor in (tensor for tensor in graph.initializer if tensor.raw_data and tensor.name not in results):
            if math.prod(tensor.dims) >= LARGE:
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


def _readers(graph: Any) -> defaultdict[str, list[Any]]:
    found = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            found[name].append(node)
    return found


def ends_of_products(graph: Any, kept: set[str]) -> list[str]:
    """The biases and reshapes between a product and `kept` nodes alone. Left in float, they need no rounding."""
    readers = _readers(graph)
    stored = {tensor.name for tensor in graph.initializer}
    following = (each for node in graph.node if node.op_type in _PRODUCTS for each in readers[node.output[0]])
    ends = (each for each in following if each.op_type in ("Add", "Reshape") and not stored.isdisjoint(each.input))
    return [x.name for x in ends if (after := readers[x.output[0]]) and all(each.name in kept for each in after)]


def feed_unrounded(graph: Any, kept: set[str], quantized_ops: Container[str], clamped: Container[str]) -> None:
    """The quantizer rounds a tensor for all its readers if one needs that. Give `kept` nodes the floats.

    A product of integers can give floats too, if no reader needs its result rounded. The `clamped` tensors stay
    as they are, since their rounding stands for a ReLU that the quantizer has removed.
    """
    producers = {name: node for node in graph.node for name in node.output}
    readers = _readers(graph)
    ends = {each.name for each in graph.output}
    ends |= {name for inner in graphs_in(graph) if inner is not graph for node in inner.node for name in node.input}
    for back in [node for node in graph.node if node.op_type == "DequantizeLinear"]:
        forth = producers.get(back.input[0])
        if forth is None or forth.op_type != "QuantizeLinear" or forth.input[0] in clamped:
            continue
        source = producers.get(forth.input[0])
        own = readers[back.output[0]]
        floats = [node for node in own if node.name in kept]
        is_spare = len(floats) == len(own) and back.output[0] not in ends and len(readers[forth.output[0]]) == 1
        is_float = source is None or source.name in kept or source.op_type not in quantized_ops
        if floats and (is_float or (is_spare and source and source.op_type in _PRODUCTS)):
            for node in floats:
                node.input[:] = [forth.input[0] if name == back.output[0] else name for name in node.input]
            for node in (back, forth) if is_spare else ():
                graph.node.remove(node)


def shield_float_weights(graph: Any, kept: set[str]) -> None:
    """As it loads, ONNX Runtime quantizes a float layer that stands between a DequantizeLinear and a QuantizeLinear.

    A Clip with no bounds in front of the layer stops that.
    """
    from onnx import helper

    producers = {name: node for node in graph.node for name in node.output}
    readers = _readers(graph)

    def is_rounded(node: Any) -> bool:
        after = readers[node.output[0]]
        passes = len(after) == 1 and after[0].op_type in ("Relu", "Clip", "Add", "Reshape")
        return is_rounded(after[0]) if passes else any(each.op_type == "QuantizeLinear" for each in after)

    for node in [x for x in graph.node if x.name in kept and x.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]:
        source = producers.get(node.input[0])
        while source and source.op_type in ("Reshape", "Transpose", "MaxPool"):  # it moves the rounding past these
            source = producers.get(source.input[0])
        if source and source.op_type == "DequantizeLinear" and node.input[1] not in producers and is_rounded(node):
            graph.node.append(helper.make_node("Clip", node.input[:1], [name := f"{node.output[0]}/float"], name))
            node.input[0] = name
