"""A TensorFlow model to one GraphDef that needs no checkpoint, no file and no initializer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgemeter.formats.reading import reading
from edgemeter.formats.tensorflow import TENSORFLOW
from edgemeter.formats.tensorflow.ends import VARIABLES, Ends, changes_variable, producer
from edgemeter.formats.tensorflow.files import new_meta, signatures_in
from edgemeter.formats.tensorflow.messages import TABLE_INITIALIZERS
from edgemeter.prepare.checking import Array, Reference, is_repeated
from edgemeter.prepare.samples import Feeding, by_slot, value_for
from edgemeter.prepare.tf import edges, inference
from edgemeter.prepare.tf.codebooks import with_constants
from edgemeter.prepare.tf.document import Document, check_structure
from edgemeter.prepare.tf.edges import INITIALIZER, all_nodes, become, fresh_name, nodes_by_name, pruned, tensorflow
from edgemeter.prepare.tf.feeds import describe, reference_of, slots_of
from edgemeter.prepare.tf.session import Loaded, running
from edgemeter.prepare.tf.tables import embed_tables
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.results.inspection import Port


def freeze(
    document: Document, feeding: Feeding, constants: Mapping[str, Any] | None = None
) -> tuple[Document, Reference]:
    """The frozen model, and what the original gives. `constants` fix inputs, as `Feeding.inputs` does."""
    check_structure(document)
    with reading(document.name, TENSORFLOW):
        return _freeze(document, feeding, constants or {})


def _freeze(document: Document, feeding: Feeding, constants: Mapping[str, Any]) -> tuple[Document, Reference]:
    notes, ends = document.source.notes, document.ends()
    outputs = list(ends.outputs.values())
    graph_def = _with_placeholders(document, ends)
    ends_in_copy = {key: _placeholder_for(edge) for key, edge in ends.inputs.items()}
    updates = [node.name for node in graph_def.node if changes_variable(node.op)]  # they lead to moving averages
    graph_def = inference.inlined(graph_def, [*outputs, *(() if document.graph_def.library.function else updates)])
    values = _constants(document, ends, constants)
    for name, value in inference.training_switches(graph_def, outputs).items():
        if name not in values:
            values[name] = np.array(value)
            notes.append(f"the training switch {name} was set to {str(value).lower()}")
    graph_def = inference.resolved(graph_def, values, outputs)
    if gone := [edge for edge in outputs if producer(edge) not in nodes_by_name(graph_def)]:
        raise EdgemeterError(document.name, f"{some(gone)} is computed only in training", "Choose with --output")
    original = document
    if settled := inference.settle_layers(graph_def, outputs):
        original = document.copy()
        inference.settle_layers(original.graph_def, outputs)
        notes.append(f"{' and '.join(settled)}, in the original too for the check")
    if dropped := inference.drop_updates(graph_def, outputs):
        notes.append(f"{len(dropped)} update{'s' if len(dropped) > 1 else ''} of variables dropped")
    graph_def = pruned(graph_def, outputs)
    _check_state(document, graph_def)

    nodes = nodes_by_name(graph_def)
    used = {key: edge for key, edge in ends.inputs.items() if ends_in_copy[key] in nodes and edge not in values}
    with Loaded(original, Ends(used, ends.outputs)) as loaded:
        _feed_the_rest(loaded, ends, values)
        graph_def = _without_variables(document.name, graph_def, loaded.read(_variables(graph_def)), outputs)
        try:
            sizes = embed_tables(graph_def, loaded.table)
        except EdgemeterError as error:
            cause = f"a lookup table is empty, as nothing in the file fills it ({error.cause})"
            raise EdgemeterError(
                document.name, cause, "Freeze the SavedModel or checkpoint that it came from"
            ) from error
        ports = describe(document, used, loaded), describe(document, ends.outputs, loaded)
        reference = reference_of(loaded, feeding)
        if dropped and not reference.obstacle and not is_repeated(reference, loaded):
            cause = f"its outputs depend on state that it updates ({some(dropped, 3)}), and a frozen graph keeps none"
            raise EdgemeterError(document.name, cause, "Export it with that state as inputs and outputs")
    _name_what_is_left_out(document, [key for key, edge in ends.inputs.items() if key in used or edge in values])
    if sizes:
        notes.append(f"{len(sizes)} lookup table{'s' if len(sizes) > 1 else ''} embedded, with {sum(sizes):,} keys")
    stated = Ends({key: ends_in_copy[key] for key in used}, _terminal_outputs(graph_def, ends.outputs, ports[1]))
    meta = _as_meta_graph(document.name, graph_def, stated, *ports)
    return replace(
        document, kind="GraphDef", meta=meta, gradients={}, items=[], checkpoint=None, stated=stated
    ), reference


def _name_what_is_left_out(document: Document, inputs: list[str]) -> None:
    """`inputs` are those that the frozen graph has, or that were fixed."""
    if others := [name for name in signatures_in(document.meta) if name != document.signature]:
        document.source.warnings.append(
            f"the result has only the signature {document.signature}; {some(others)} left out, "
            "so write a file for each with --signature"
        )
    if unused := [key for key in (document.stated.inputs if document.stated else ()) if key not in inputs]:
        document.source.warnings.append(f"the input {some(unused)} was left out, since no output depends on it")


def _placeholder_for(edge: str) -> str:
    return edge.replace(":", "_")


def _with_placeholders(document: Document, ends: Ends) -> Any:
    """A copy in which each input is a placeholder, and nothing is tied to a device or to its training script."""
    graph_def = with_constants(document.copy().graph_def, document.items)
    nodes = nodes_by_name(graph_def)
    for port in describe(document, ends.inputs):
        edge = ends.inputs[port.name]
        if not nodes[producer(edge)].op.startswith("Placeholder"):
            node = nodes[edge] if edge in nodes else graph_def.node.add(name=_placeholder_for(edge))
            edges.become_placeholder(node, tensorflow().as_dtype(port.dtype).as_datatype_enum, port.shape)
    moved = {edge: _placeholder_for(edge) for edge in ends.inputs.values() if edge not in nodes}
    for node in graph_def.node if moved else ():
        node.input[:] = [moved.get(edge, edge) for edge in node.input]
    for node in all_nodes(graph_def):
        node.attr.pop("_class", None)
    return graph_def


def _constants(document: Document, ends: Ends, constants: Mapping[str, Any]) -> dict[str, Array]:
    if not constants:
        return {}
    nodes = nodes_by_name(document.graph_def)
    defaults = {name: name for name, node in nodes.items() if node.op == "PlaceholderWithDefault"}
    with Loaded(document, Ends(defaults | ends.inputs, ends.outputs)) as loaded:
        slots = {slot.name: slot for slot in slots_of(loaded)}
        given = by_slot(document.name, list(slots.values()), constants)
        return {loaded.ends.inputs[key]: value_for(slots[key], value) for key, value in given.items()}


def _feed_the_rest(loaded: Loaded, ends: Ends, values: Mapping[str, Array]) -> None:
    """The original still has its switches, and inputs that only its training branches read."""
    loaded.assign(values)
    unused = {key: edge for key, edge in ends.inputs.items() if key not in loaded.ends.inputs}
    for port in describe(loaded.document, unused):
        if producer(unused[port.name]) in loaded.needed and port.dtype in np.sctypeDict:
            loaded.fixed[edges.tensor_name(unused[port.name])] = np.zeros(
                [size or 1 for size in port.shape or ()], port.dtype
            )
    fed = [name for name in values if name in loaded.needed and name not in loaded.variables]
    loaded.fixed |= {edges.tensor_name(name): values[name] for name in fed}


def _variables(graph_def: Any) -> list[str]:
    return [node.name for node in graph_def.node if node.op in VARIABLES]


def _check_state(document: Document, graph_def: Any) -> None:
    if writers := [node.name for node in all_nodes(graph_def) if changes_variable(node.op)]:
        cause = f"the outputs change variables, in {some(writers, 3)}, and a frozen graph keeps no state"
        raise EdgemeterError(document.name, cause, "Export it with that state as inputs and outputs")
    if document.checkpoint is None and (names := _variables(graph_def)):
        fix = "Put its variables folder back" if document.kind == "SavedModel" else "Give --checkpoint to `freeze`"
        raise EdgemeterError(document.name, f"it has variables ({some(names, 3)}) but no checkpoint", fix)


class _Values:
    """What TensorFlow's converter needs of a session."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        self.values = values

    def run(self, tensors: list[str]) -> list[Array]:
        return [self.values[producer(name).removesuffix("/Read/ReadVariableOp")] for name in tensors]


def _without_variables(subject: str, graph_def: Any, values: Mapping[str, Array], outputs: list[str]) -> Any:
    if values:
        _spell_for_converter(graph_def)
        with running(subject):
            convert = tensorflow().compat.v1.graph_util.convert_variables_to_constants
            versions, graph_def = graph_def.versions, convert(_Values(values), graph_def, list(map(producer, outputs)))
        graph_def.versions.CopyFrom(versions)
    graph_def = pruned(graph_def, outputs)
    for node in all_nodes(graph_def):
        node.device = ""
        node.ClearField("experimental_debug_info")
        node.attr.pop("_class", None)
        if values and not node.op.startswith("Placeholder"):
            node.attr.pop("_output_shapes", None)  # those of handles no longer hold
    return graph_def


def _spell_for_converter(graph_def: Any) -> None:
    """TensorFlow's converter leaves these uses of a variable as they are."""
    nodes = nodes_by_name(graph_def)
    for node in list(graph_def.node):
        if node.op == "Variable":
            node.op = "VariableV2"
        elif node.op in ("RefEnter", "RefSwitch", "RefIdentity") and edges.origin(nodes, node.name).op in VARIABLES:
            node.op = node.op.removeprefix("Ref")
        elif node.op in ("VarIsInitializedOp", "IsVariableInitialized"):
            edges.become_constant(node, True)
        elif node.op == "VariableShape" and (variable := edges.origin(nodes, node.input[0])).op in VARIABLES:
            node.op, node.attr["T"].type = "Shape", variable.attr["dtype"].type
    for function in graph_def.library.function:
        for node in [
            node for node in function.node_def if node.op == "ResourceGather" and not node.attr["batch_dims"].i
        ]:
            types = {"Tparams": node.attr["dtype"].type, "Tindices": node.attr["Tindices"].type}
            read = become(
                function.node_def.add(name=f"{node.name}/read"),
                "ReadVariableOp",
                node.input[:1],
                dtype=types["Tparams"],
            )
            become(node, "Gather", [f"{read.name}:value:0", *node.input[1:]], **types)


def _terminal_outputs(graph_def: Any, outputs: dict[str, str], ports: list[Port]) -> dict[str, str]:
    """A bare graph's outputs are found as the nodes that feed nothing, so each output is made one."""
    taken, found = {node.name for node in graph_def.node}, {}
    read = {producer(edge) for node in graph_def.node for edge in node.input}
    read.update(producer(edge) for edge in outputs.values() if ":" in edge)
    for port, (key, edge) in zip(ports, outputs.items(), strict=True):
        found[key] = edge
        if producer(edge) in read and port.dtype != "unknown":
            wanted = key if edges.NODE_NAME.fullmatch(key) and key not in taken else f"{_placeholder_for(edge)}_output"
            node = graph_def.node.add(name=fresh_name(wanted, taken))
            found[key] = become(node, "Identity", [edge], T=tensorflow().as_dtype(port.dtype).as_datatype_enum).name
    return found


def _as_meta_graph(subject: str, graph_def: Any, ends: Ends, inputs: list[Port], outputs: list[Port]) -> Any:
    tf, meta = tensorflow(), new_meta(subject)
    meta.graph_def.CopyFrom(graph_def)
    signature = meta.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    for infos, ports, names in ((signature.inputs, inputs, ends.inputs), (signature.outputs, outputs, ends.outputs)):
        for port in ports:
            info = infos[port.name]
            info.name = edges.tensor_name(names[port.name])
            info.dtype = 0 if port.dtype == "unknown" else tf.as_dtype(port.dtype).as_datatype_enum
            info.tensor_shape.CopyFrom(tf.TensorShape(port.shape).as_proto())
    if INITIALIZER in nodes_by_name(graph_def):
        meta.collection_def[TABLE_INITIALIZERS].node_list.value.append(INITIALIZER)
    return meta
