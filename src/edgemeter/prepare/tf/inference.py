"""Taking training out of a graph: its switches, its dropout, its batch statistics and its updates."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.tensorflow.ends import VARIABLES, changes_variable, data_inputs, producer
from edgemeter.graph.order import running_order
from edgemeter.prepare.tf import edges
from edgemeter.prepare.tf.edges import all_nodes, become, become_constant, nodes_by_name, origin, plain, pruned
from edgemeter.prepare.tf.feeds import is_random

_SWITCH_NAME = re.compile(
    r"(?i)(^|[/_])(is_?)?(train(ing)?|learning_phase|phase_train)(_?(mode|phase|flag|ph))?(_\d+)?$"
)
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def inlined(graph_def: Any, kept: list[str]) -> Any:
    """With function calls expanded by TensorFlow's optimizer. One that holds an op that it lacks stays a call."""
    graph_def = pruned(graph_def, kept)
    if not graph_def.library.function:
        return graph_def
    for node in all_nodes(graph_def):
        for key in ("_lower_using_switch_merge", "_noinline", "_XlaMustCompile"):  # Keras compiles grouped convolutions
            node.attr.pop(key, None)
        if node.op == "Placeholder" and "shape" not in node.attr:  # the optimizer does not know the default
            node.attr["shape"].shape.unknown_rank = True
    for function in graph_def.library.function:
        for key in ("api_implements", "_noinline", "_XlaMustCompile"):
            function.attr.pop(key, None)
    tf = edges.tensorflow()
    meta = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta.collection_def["train_op"].node_list.value.extend(map(producer, kept))  # what the optimizer must keep
    settings = tf.compat.v1.ConfigProto()
    rewrites = settings.graph_options.rewrite_options
    rewrites.min_graph_nodes, rewrites.function_optimization = -1, rewrites.AGGRESSIVE
    rewrites.optimizers.append("function")
    try:
        with quietly():
            expanded = need("tensorflow.python.grappler.tf_optimizer", "a graph").OptimizeGraph(settings, meta)
    except (tf.errors.OpError, ValueError):
        return graph_def
    return pruned(expanded, kept)


def training_switches(graph_def: Any, outputs: list[str]) -> dict[str, bool]:
    """The value for inference of each flag that guards training, or is named as if it did."""
    nodes, found = nodes_by_name(graph_def), {}
    for name in sorted(edges.upstream(nodes, outputs)):
        node = nodes[name]
        flag = (node.op.startswith("Placeholder") or node.op in VARIABLES) and "dtype" in node.attr
        if (
            flag
            and node.attr["dtype"].type == edges.tensorflow().bool
            and not ("shape" in node.attr and node.attr["shape"].shape.dim)
        ):
            off, on = (_training_ops(resolved(graph_def, {name: value}, outputs), outputs) for value in (False, True))
            if off != on or _SWITCH_NAME.search(name):
                found[name] = on < off
    return found


def _training_ops(graph_def: Any, outputs: list[str]) -> int:
    nodes = all_nodes(pruned(graph_def, outputs))
    return sum(is_random(node.op) or changes_variable(node.op) or _uses_batch(node) for node in nodes)


def _uses_batch(node: Any) -> bool:
    return node.op.startswith("FusedBatchNorm") and ("is_training" not in node.attr or node.attr["is_training"].b)


def resolved(graph_def: Any, values: Mapping[str, Any], outputs: list[str]) -> Any:
    """A copy in which the nodes in `values` are constants, and branches that can't be taken are gone."""
    copy = edges.copied(graph_def)
    nodes = nodes_by_name(copy)
    for node in copy.node:
        if node.op == "ReadVariableOp" and origin(nodes, node.name).name in values:
            become_constant(node, values[origin(nodes, node.name).name])
    for name in values.keys() & nodes.keys():
        if nodes[name].op != "VarHandleOp":
            become_constant(nodes[name], values[name], nodes[name].attr["dtype"].type or None)
    while _fold(copy):
        copy = inlined(copy, outputs)
    return copy


def _fold(graph_def: Any) -> bool:
    """Folds TensorFlow 1's Switch and Merge. Returns whether an If became a call, which is to be expanded."""
    nodes, tf = nodes_by_name(graph_def), edges.tensorflow()
    known: dict[str, bool] = {}
    dead: set[str] = set()  # nodes, and the unused ports of switches as `name:port`
    moved: dict[str, str] = {}
    called = False

    def before(name: str) -> Iterable[str]:
        return [each for each in map(producer, nodes[name].input) if not nodes[each].op.endswith("NextIteration")]

    def is_dead(edge: str) -> bool:
        return producer(edge) in dead or (edge[0] != "^" and edges.tensor_name(edge) in dead)

    for node in map(nodes.__getitem__, running_order(nodes, before)):
        kind, name, data = node.op.removeprefix("Ref"), node.name, data_inputs(node)
        live = [edge for edge in data if not is_dead(edge) and not nodes[producer(edge)].op.endswith("NextIteration")]
        if not live if kind == "Merge" else any(map(is_dead, node.input)):
            dead.add(name)
            continue
        if kind == "Merge" and any(map(is_dead, data)):
            if len(live) == 1:
                index = become_constant(graph_def.node.add(name=f"{name}/taken"), data.index(live[0]))
                moved[f"{name}:1"] = index.name
                become(node, "Identity", [*live, *edges.controls(node)], T=node.attr["T"].type)
            else:
                node.input[:], node.attr["N"].i = [*live, *edges.controls(node)], len(live)
        node.input[:] = [moved.get(edge, edge) for edge in node.input]
        data = [plain(edge) for edge in data_inputs(node)]
        if kind == "Const" and (held := node.attr["value"].tensor).dtype == tf.bool and not held.tensor_shape.dim:
            known[name] = bool(tf.make_ndarray(held))
        elif kind == "Switch" and data[1] in known:
            dead.add(f"{name}:{int(not known[data[1]])}")
            moved[f"{name}:1"] = name
            known |= {name: known[data[0]]} if data[0] in known else {}
            become(node, "Identity", [data[0], *edges.controls(node)], T=node.attr["T"].type)
        elif kind in ("If", "StatelessIf") and data[0] in known:
            node.attr["f"].CopyFrom(node.attr["then_branch" if known[data[0]] else "else_branch"])
            for key in set(node.attr) - {"f", "Tin", "Tout"}:
                del node.attr[key]
            node.op, called = _CALLS[kind == "If"], True
            del node.input[0]
        elif data and data[0] in known and (kind in ("Identity", "Squeeze", "LogicalNot") or _is_invariant(node)):
            known[name] = known[data[0]] != (kind == "LogicalNot")
    edges.delete_nodes(graph_def, dead)
    return called


def _is_invariant(node: Any) -> bool:
    return node.op == "Enter" and "is_constant" in node.attr and bool(node.attr["is_constant"].b)


def settle_layers(graph_def: Any, outputs: list[str]) -> list[str]:
    """Mends dropout and batch norms that were built for training with no switch. Returns a note for each kind."""
    nodes, notes = nodes_by_name(graph_def), []
    needed = [nodes[name] for name in sorted(edges.upstream(nodes, outputs))]
    if count := sum(_remove_dropout(nodes, node) for node in needed if node.op in ("Mul", "Select", "SelectV2")):
        notes.append(f"{count} dropout layer{'s' if count > 1 else ''} removed")
    consumers = edges.consumers_of(graph_def)
    if count := sum(_use_averages(nodes, consumers, node) for node in needed if _uses_batch(node)):
        notes.append(f"{count} batch norm{'s' if count > 1 else ''} switched to moving averages")
    return notes


def _remove_dropout(nodes: Mapping[str, Any], node: Any) -> bool:
    """It is `x / keep` or `x * scale`, masked by a floor or a comparison of uniform noise."""

    def is_mask(edge: str, depth: int = 5, decided: bool = False) -> bool:
        each = nodes[producer(edge)]
        if each.op == "RandomUniform" or not depth:
            return decided and each.op == "RandomUniform"
        decided = decided or each.op in ("Floor", "GreaterEqual")
        passes = each.op in ("Floor", "GreaterEqual", "Cast", "Add", "AddV2", "Mul")
        return passes and any(is_mask(other, depth - 1, decided) for other in data_inputs(each))

    mask, value = data_inputs(node)[:2][:: -1 if node.op == "Mul" else 1]
    scaled = nodes[producer(value)]
    if not is_mask(mask) or scaled.op not in ("Mul", "RealDiv", "Div"):
        return False
    become(node, "Identity", [scaled.input[0]], T=node.attr["T"].type)
    return True


def _use_averages(nodes: Mapping[str, Any], consumers: Mapping[str, list[Any]], node: Any) -> bool:
    """The moving mean and variance are its own inputs, or the variables that its statistics update."""
    averages = []
    for port in (1, 2):
        found = [node.input[2 + port]] if origin(nodes, node.input[2 + port]).op in VARIABLES else []
        reached = [each for each in consumers.get(node.name, ()) if f"{node.name}:{port}" in each.input]
        for _ in range(5):
            for variable in (origin(nodes, each.input[0]) for each in reached if changes_variable(each.op)):
                reads = [each.name for each in consumers[variable.name] if each.op in ("Identity", "ReadVariableOp")]
                found += reads[:1]
            reached = [later for each in reached for later in consumers.get(each.name, ())]
        averages += found[:1]
    if len(averages) == 2:
        node.input[3:5], node.attr["is_training"].b = averages, False
    return len(averages) == 2


def drop_updates(graph_def: Any, outputs: list[str]) -> list[str]:
    """Cuts the control edges that make a run update variables. Returns the updates that the outputs lose."""
    nodes, consumers = nodes_by_name(graph_def), edges.consumers_of(graph_def)
    updates = {name for name in edges.upstream(nodes, outputs) if changes_variable(nodes[name].op)}
    after, pending = set(updates), list(updates)
    while pending:
        later = {node.name for node in consumers.get(pending.pop(), ())} - after
        after |= later
        pending += later
    for node in graph_def.node if updates else ():
        node.input[:] = [edge for edge in node.input if edge[0] != "^" or edge[1:] not in after]
    return sorted(updates - edges.upstream(nodes, outputs))
