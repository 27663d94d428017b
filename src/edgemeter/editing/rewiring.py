"""Edits that remove or replace ops: residual blocks that are dropped, and activations that become ReLU."""

from collections.abc import Collection, Sequence
from dataclasses import replace as with_fields
from typing import NamedTuple

from msgspec.structs import replace

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.modules import block_of
from edgemeter.graph.ops import Op, ops_named

_KEEPS_VALUES = ops_named("reshape transpose identity quantize dequantize cast")
_MOST_BRANCHES = 4  # a module with more is a stage
_COSTLY = ops_named("gelu silu mish hard_swish elu selu celu")
_CURVES = ops_named("sigmoid hard_sigmoid erf tanh")  # which an activation that is spelled out multiplies its input by


class Block(NamedTuple):
    """Residual branches of one module. Without it, each sum gives way to its shortcut."""

    name: str
    sums: dict[Node, Tensor]
    nodes: list[Node]


def pruned(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or not node.outputs or node.op == Op.VARIABLE:
            needed.update(node.inputs)
            nodes.append(node)
    return with_fields(graph, nodes=nodes[::-1])


def residual_blocks(graph: Graph) -> list[Block]:
    places = {tensor: place for place, node in enumerate(graph.nodes) for tensor in node.outputs}
    by_module: dict[str, list[Block]] = {}
    for node in graph.nodes:
        if node.op != Op.ADD or len(node.inputs) != 2 or node.outputs[0] in graph.outputs:
            continue
        for shortcut, other in (node.inputs, node.inputs[::-1]):
            if shortcut.shape == node.outputs[0].shape and (branch := _branch(graph.nodes, places, shortcut, other)):
                block = Block(f"the branch into {node.name}", {node: shortcut}, [*branch, node])
                module = block_of([each.module for each in branch if _has_weights(each)])
                module = module or block_of([each.module for each in branch if each.module])
                by_module.setdefault(module or block.name, []).append(block)
                break
    blocks = []
    for name, own in by_module.items():
        sums = {node: shortcut for each in own for node, shortcut in each.sums.items()}
        blocks += [Block(name, sums, [x for each in own for x in each.nodes])] if len(own) <= _MOST_BRANCHES else own
    return blocks


def _has_weights(node: Node) -> bool:
    return node.op.family in ("conv", "matmul")


def _branch(nodes: Sequence[Node], places: dict[Tensor, int], shortcut: Tensor, end: Tensor) -> list[Node]:
    """The ops from a shortcut's start to `end`, if there is such a way and it has weights."""
    while shortcut in places and nodes[places[shortcut]].op in _KEEPS_VALUES:
        shortcut = nodes[places[shortcut]].inputs[0]
    reached, between = {shortcut}, nodes[places.get(shortcut, -1) + 1 : places.get(end, -1) + 1]
    for node in between if not shortcut.constant else ():
        reached.update(() if reached.isdisjoint(node.inputs) else node.outputs)
    needed, branch = {end} & reached, []
    for node in reversed(between):
        if not needed.isdisjoint(node.outputs):
            needed.update(reached.intersection(node.inputs))
            branch.append(node)
    return branch[::-1] if any(map(_has_weights, branch)) else []


def without(graph: Graph, blocks: Collection[Block]) -> Graph:
    shortcuts = {node: shortcut for block in blocks for node, shortcut in block.sums.items()}
    same, nodes = dict[Tensor, Tensor](), []
    for node in graph.nodes:
        if node not in shortcuts:
            nodes.append(replace(node, inputs=tuple(map(same.get, node.inputs, node.inputs))))
            continue
        kept = same.get(shortcuts[node], shortcuts[node])
        if FORMATS[graph.format].scales_on_tensors and kept.quantization != node.outputs[0].quantization:
            nodes.append(_as(node, Op.QUANTIZE, kept))  # its readers were quantized for the scale of the sum
        else:
            same[node.outputs[0]] = kept
    return pruned(with_fields(graph, nodes=nodes))


def _as(node: Node, op: Op, source: Tensor) -> Node:
    return Node(node.name, op, op.value, (source,), node.outputs, scope=node.module)


def costly_activations(graph: Graph) -> dict[Node, Tensor]:
    """The last op of each, with the tensor that goes into it."""
    found: dict[Node, Tensor] = {}
    origins: dict[Tensor, tuple[Tensor, bool]] = {}  # a function of which tensor each is, and whether a curved one
    for node in graph.nodes:
        live = [origins.get(each, (each, False)) for each in node.inputs if not (each.constant and each.size == 1)]
        if node.op in _COSTLY and len(live) == 1:
            found[node] = node.inputs[0]
        elif node.op.family in ("unary", "binary") and len({origin for origin, _ in live}) == 1:
            if node.op == Op.MUL and len(live) == 2 and live[0][1] != live[1][1]:
                found[node] = live[0][0]
            elif node.op in _CURVES or node.op.family == "binary":
                origins[node.outputs[0]] = live[0][0], node.op in _CURVES or any(curved for _, curved in live)
    return {node: source for node, source in found.items() if not node.source_op.startswith(("QLinear", "Bias"))}


def with_relu(graph: Graph) -> Graph:
    found = costly_activations(graph)
    nodes = [_as(node, Op.RELU, found[node]) if node in found else node for node in graph.nodes]
    return pruned(with_fields(graph, nodes=nodes))
