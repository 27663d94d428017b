"""A frozen graph to TFLite, with TensorFlow's converter, or to ONNX, with tf2onnx."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.format import Format
from edgemeter.formats.input_shapes import InputShapes, declared_dims, resolve_inputs
from edgemeter.formats.tensorflow.ends import Ends, data_inputs
from edgemeter.formats.tflite import TFLITE
from edgemeter.prepare.checking import Reference
from edgemeter.prepare.converting import Choices, Converted, read_result
from edgemeter.prepare.onnx.files import serialized
from edgemeter.prepare.running import check_file
from edgemeter.prepare.sources import Source
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.document import Document, open_document
from edgemeter.prepare.tf.edges import become, nodes_by_name, tensor_name, tensorflow
from edgemeter.prepare.tf.feeds import describe
from edgemeter.prepare.tf.freezing import freeze
from edgemeter.prepare.tf.plugins import plugin_port, stand_in_for_plugins
from edgemeter.prepare.tflite.files import load_tflite, new_signature, packed
from edgemeter.records.errors import EdgemeterError, brief, some

Shapes = dict[str, tuple[int | None, ...] | None]

OPSET = 18
PLUGIN_DOMAIN = "trt.plugins"


def frozen_tensorflow(
    source: Source, choices: Choices, constants: Mapping[str, Any] | None = None
) -> tuple[Document, Reference]:

    document = open_document(source, choices.checkpoint, choices.signature, choices.feeding.shapes)
    document.choose_outputs(choices.outputs)
    return freeze(document, choices.feeding, constants)


def convert(source: Source, target: Format, choices: Choices, tolerance: float, static: bool) -> Converted:

    frozen, reference = frozen_tensorflow(source, choices)
    ends = frozen.ends()
    ports = describe(frozen, ends.inputs)
    tried = dict(zip(ends.inputs, (each.shape for each in next(iter(reference.samples), ())), strict=False))
    given = _by_key(ends.inputs, choices.feeding.shapes)
    if static and (choices.feeding.data or choices.feeding.inputs):
        given = tried | given
    shapes: Shapes = {}
    for port in ports:  # one that states no rank has the rank that it ran with
        ran = None if port.name not in tried else (None,) * len(tried[port.name])
        shapes[port.name] = given.get(port.name, ran if port.shape is None else port.shape)
    if static:
        declared = {key: declared_dims(dims) for key, dims in shapes.items()}
        shapes = dict(resolve_inputs(source.name, declared, {}, source.notes, resizable=False))
    if target is TFLITE:
        data = to_tflite(frozen, shapes)
        if frozen.signature:
            model = load_tflite(data)
            model.signatureDefs = [new_signature(model, frozen.signature, list(ends.inputs), list(ends.outputs))]
            data = packed(model)
    else:
        data = serialized(source.name, to_onnx(frozen, shapes))
    sizes = {key: tuple(size or 1 for size in dims or ()) for key, dims in shapes.items()} | ({} if static else tried)
    graph = read_result(source, target.name, data, {end_name(key): dims for key, dims in sizes.items()})
    return Converted(graph, check_file(reference, graph, tolerance, source.warnings))


def _by_key(inputs: dict[str, str], shapes: InputShapes) -> dict[str, tuple[int, ...]]:
    """Under the signature's keys, whether they were given by those, by node, or with no name."""
    names = {alias: key for key, edge in inputs.items() for alias in ("", edge, f"{edge}:0")}
    names |= {key: key for key in inputs}
    return {names[name]: tuple(shape) for name, shape in shapes.items() if name in names}


def end_name(key: str) -> str:
    """A signature's key as a name that a node can have."""
    return re.sub(r"^[_/\-]|[^\w./\-]", "x", key.replace(":", "_"), flags=re.ASCII)


def _named(frozen: Document, shapes: Shapes) -> tuple[Any, Ends]:
    """A copy whose inputs have these shapes, and whose inputs and outputs are nodes under the signature's names."""
    graph_def = frozen.copy().graph_def
    ends = frozen.ends()
    wanted = {key: end_name(key) for key in (*ends.inputs, *ends.outputs)}
    taken = {node.name for node in graph_def.node} | set(wanted.values())
    names = {edge: wanted[key] for key, edge in ends.inputs.items()}
    names |= {
        name: edges.fresh_name(name, taken)
        for name in nodes_by_name(graph_def)
        if name in wanted.values() and name not in names
    }

    renamed = partial(edges.renamed, names=names)
    for node in graph_def.node:
        if node.name in ends.inputs.values():
            key = next(key for key, edge in ends.inputs.items() if edge == node.name)
            edges.become_placeholder(node, node.attr["dtype"].type, shapes[key])
        elif node.op == "PlaceholderWithDefault":
            become(node, "Identity", node.input, T=node.attr["dtype"].type)
        elif edges.op_def(node.op):
            node.attr.pop("_output_shapes", None)
        node.name = renamed(node.name)
        node.input[:] = list(map(renamed, node.input))
    outputs = {}
    for port in describe(frozen, ends.outputs):
        outputs[port.name] = wanted[port.name] + ("_output" if port.name in ends.inputs else "")
        code = tensorflow().as_dtype("float32" if port.dtype == "unknown" else port.dtype).as_datatype_enum
        become(graph_def.node.add(name=outputs[port.name]), "Identity", [renamed(ends.outputs[port.name])], T=code)
    return edges.pruned(graph_def, outputs.values()), Ends({key: wanted[key] for key in ends.inputs}, outputs)


def to_tflite(frozen: Document, shapes: Shapes) -> bytes:
    tf = tensorflow()
    graph_def, ends = _named(frozen, shapes)
    if plugins := [node.op for node in stand_in_for_plugins(edges.pruned(graph_def, ends.outputs.values()))]:
        raise EdgemeterError(frozen.name, f"TFLite has no place for the plugin {some(plugins)}", "Convert it to ONNX")
    _name_tables(graph_def)
    path = Path(frozen.source.scratch("frozen.pb"))
    path.write_bytes(graph_def.SerializeToString())
    try:
        with quietly():
            converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
                str(path), list(ends.inputs.values()), list(ends.outputs.values())
            )
            converter.drop_control_dependency = False
            return bytes(converter.convert())
    except Exception as error:  # the converter has types of its own
        lacking = re.findall(r"(?m)^(?:TF Select|Custom) ops: (.+)", str(error))
        first = re.search(r"error: (?:loc\(.*?\): )?(.+)", str(error))
        cause = (
            f"TFLite has no op {brief(', '.join(lacking), 160)}"
            if lacking
            else f"TensorFlow's converter failed ({brief(first[1] if first else error, 160)})"
        )
        fix = "Try ONNX, or cut those ops off with `edgemeter graph rewrite MODEL --replace NODE=Placeholder -o FILE`"
        raise EdgemeterError(frozen.name, cause, fix) from error


def _name_tables(graph_def: Any) -> None:
    """TFLite's tables have an identity of their own, which the converter derives from the shared name."""
    for node in graph_def.node:
        if node.op == "HashTableV2" and not node.attr["shared_name"].s:
            node.attr["shared_name"].s = node.name.encode()


def to_onnx(frozen: Document, shapes: Shapes) -> Any:
    tf = tensorflow()
    graph_def, ends = _named(frozen, shapes)
    tf2onnx = need("tf2onnx", frozen.name)
    tables = _take_tables(graph_def)
    plugins = stand_in_for_plugins(graph_def)
    # Around each plugin the graph is converted as if it ended there and began again.
    results = [
        node.name for node in graph_def.node if node.op == "Placeholder" and node.name not in ends.inputs.values()
    ]
    operands = [
        edge for plugin in plugins for edge in data_inputs(plugin) if edge not in (*results, *ends.inputs.values())
    ]
    inputs = list(map(tensor_name, (*ends.inputs.values(), *results)))
    outputs = list(dict.fromkeys(map(tensor_name, (*ends.outputs.values(), *operands))))
    renamed = {tensor_name(name): name for name in (*inputs, *outputs)} | {
        f"{name}:0": name for side in ends for name in side.values()
    }
    try:
        with quietly(), tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")
            converted = tf2onnx.tfonnx.process_tf_graph(
                graph,
                continue_on_error=True,
                opset=OPSET,
                input_names=inputs,
                output_names=outputs,
                tensors_to_rename={old: new for old, new in renamed.items() if old != new},
                initialized_tables=tables,
            )
            model = tf2onnx.optimizer.optimize_graph(converted, catch_errors=True).make_model("converted by edgemeter")
    except Exception as error:  # tf2onnx raises what it meets
        raise EdgemeterError(frozen.name, f"tf2onnx failed ({brief(error, 160)})", "Try TFLite") from error
    if lacking := sorted(_unconverted(model.graph)):
        fix = "Try TFLite, or cut those ops off with `edgemeter graph rewrite MODEL --replace NODE=Placeholder -o FILE`"
        raise EdgemeterError(frozen.name, f"ONNX has no op for {some(lacking, 8)}", fix)
    if plugins:
        _add_plugins(model, plugins, renamed, len(ends.outputs))
    return model


def _unconverted(graph: Any) -> set[str]:
    import onnx

    found = {node.op_type for node in graph.node if not onnx.defs.has(node.op_type, node.domain)}
    return found.union(*(_unconverted(each.g) for node in graph.node for each in node.attribute if each.HasField("g")))


def _take_tables(graph_def: Any) -> dict[bytes, tuple[Any, Any]]:
    """tf2onnx wants a table's contents by its shared name, and no import."""
    tf = tensorflow()
    nodes = nodes_by_name(graph_def)
    found = {}
    imports = {
        f"^{node.name}": node
        for node in graph_def.node
        if node.op.startswith(("LookupTableImport", "LookupTableInsert"))
    }
    for node in imports.values():
        table, *contents = (edges.origin(nodes, edge) for edge in data_inputs(node))
        table.attr["shared_name"].s = table.name.encode()
        keys, values = (np.asarray(tf.make_ndarray(each.attr["value"].tensor)) for each in contents)
        found[table.attr["shared_name"].s] = keys, values
    waits = imports.keys() | {
        f"^{name}" for name, node in nodes.items() if node.op == "Merge" and name.endswith("/ready")
    }
    for node in graph_def.node:
        node.input[:] = [edge for edge in node.input if edge not in waits]
    return found


def _add_plugins(model: Any, plugins: list[Any], renamed: dict[str, str], outputs: int) -> None:
    from onnx import helper

    graph = model.graph
    declared = {each.name: each for each in graph.input}
    made = set()
    for plugin in plugins:
        count = len(edges.output_types(plugin) or [1])
        count = max(
            [
                count,
                *(
                    int(m[1]) + 1
                    for name in declared
                    if (m := re.fullmatch(rf"{re.escape(plugin.name)}/result_(\d+):0", name))
                ),
            ]
        )
        results = [tensor_name(plugin_port(f"{plugin.name}:{port}")) for port in range(count)]
        operands = [renamed.get(tensor_name(edge), tensor_name(edge)) for edge in data_inputs(plugin)]
        node = helper.make_node(plugin.op, operands, results, plugin.name, domain=PLUGIN_DOMAIN)
        given = {key: _value(plugin.attr[key]) for key in sorted(plugin.attr) if not key.startswith("_")}
        node.attribute.extend(helper.make_attribute(key, value) for key, value in given.items() if value != [])
        graph.node.append(node)
        made.update(results)
    graph.value_info.extend(each for name, each in declared.items() if name in made)
    for index in reversed([index for index, each in enumerate(graph.input) if each.name in made]):
        del graph.input[index]
    del graph.output[outputs:]
    model.opset_import.append(helper.make_opsetid(PLUGIN_DOMAIN, 1))


def _value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return [each for field in ("i", "f", "s", "b", "type") for each in getattr(attribute.list, field)]
    if kind == "tensor":
        return np.ravel(tensorflow().make_ndarray(attribute.tensor)).tolist()
    return [dim.size for dim in attribute.shape.dim] if kind == "shape" else getattr(attribute, kind or "s")
