"""Finding a GraphDef's inputs and outputs from its edges and op types alone."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from edgemeter.graph.model import DamagedModel
from edgemeter.graph.order import running_order
from edgemeter.records.errors import EdgemeterError

VARIABLES = frozenset(("Variable", "VariableV2", "VarHandleOp"))

_FEEDS = re.compile(r"Placeholder(V2)?|IteratorGetNext(Sync)?|QueueDequeue\w*")
_OPTIMIZERS = re.compile(r"(Resource)?(Sparse)?Apply\w+")
_UPDATES = re.compile(r"(Resource)?(Assign|Scatter(?!Nd$))\w*")
_SIDE_EFFECTS = re.compile(
    r"NoOp|Save\w*|Restore\w*|MergeV2Checkpoints|ShardedFilename|\w*Summary\w*"
    r"|Assert|Print\w*|InitializeTable\w*|LookupTable(Import|Insert|Export)\w*|Queue(Enqueue|Close)\w*|ControlTrigger"
)
_SHAPE_ONLY = frozenset(("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"))
_ENTRIES = ("Enter", "RefEnter")
_PLUMBING = frozenset(("Switch", "RefSwitch", "NextIteration", "LoopCond"))


class Ends(NamedTuple):
    """Tensors such as `node:1`, by the names that users know them by."""

    inputs: dict[str, str]
    outputs: dict[str, str]


def producer(edge: str) -> str:
    return edge.lstrip("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    return [edge for edge in node.input if not edge.startswith("^")]


def dependencies(nodes: Mapping[str, Any]) -> Callable[[str], list[str]]:
    """What each node comes after. A loop's way back is left out, and its exits come after all that enters it."""
    entries: dict[bytes, list[str]] = {}
    for name, node in nodes.items():
        if node.op in _ENTRIES:
            entries.setdefault(node.attr["frame_name"].s, []).append(name)

    def before(name: str) -> list[str]:
        if name not in nodes:
            raise DamagedModel(f"nothing produces {name!r}")
        found = map(producer, data_inputs(nodes[name]))
        return [each for each in found if each not in nodes or not nodes[each].op.endswith("NextIteration")]

    def first_before(name: str) -> str:
        if not (found := before(name)) or found[0] not in nodes:
            raise DamagedModel(f"the loop's node {name!r} has no input")
        return found[0]

    def needs(name: str) -> list[str]:
        found = before(name)
        if nodes[name].op in ("Exit", "RefExit"):
            for _ in range(3):  # back through its Switch and its Merge
                name = first_before(name)
            found += entries.get(nodes[name].attr["frame_name"].s, ()) if nodes[name].op in _ENTRIES else ()
        return found

    return needs


def deduce_ends(name: str, graph_def: Any, stored: Collection[str] = ()) -> Ends:
    """Outputs are what depends on an input and feeds nothing. Labels, losses, savers and summaries are left out.

    The placeholders in `stored` stand for weights.
    """
    nodes = {node.name: node for node in graph_def.node}
    needs = dependencies(nodes)
    order = running_order(nodes, needs)
    feeds = [each for each in order if _FEEDS.fullmatch(nodes[each].op) and each not in stored]
    feeds += [each for each in order if nodes[each].op == "PlaceholderWithDefault" and _rank(nodes[each]) > 1]
    fed = set(feeds)
    sources: dict[str, frozenset[str]] = {}  # the feeds whose values reach each node
    weights: dict[str, str] = {}  # the variable that a node reads out
    uses: dict[str, list[frozenset[str]]] = {}  # for each variable, the feeds that meet it at each use
    loops: dict[str, int] = {}  # how many lie around each node
    dropped: set[str] = set()
    for each in order:
        op, before = nodes[each].op, needs(each)
        loops[each] = max(map(loops.__getitem__, before), default=0) + (op in _ENTRIES) - (op in ("Exit", "RefExit"))
        reached = frozenset().union(*(sources[other] for other in before))
        sources[each] = frozenset((each,)) if each in fed else frozenset() if op in _SHAPE_ONLY else reached
        if op in VARIABLES or (op in ("Identity", "ReadVariableOp") and before and before[0] in weights):
            weights[each] = weights[before[0]] if before else each
        if each not in fed and (_SIDE_EFFECTS.fullmatch(op) or changes_variable(op) or dropped.intersection(before)):
            dropped.add(each)
        elif reached:
            for other in filter(weights.__contains__, before):
                uses.setdefault(weights[other], []).append(reached)

    if not any(_OPTIMIZERS.fullmatch(node.op) for node in graph_def.node):
        for each in order:  # a result may follow from an input's shape alone, as a batch of class names does
            sources[each] = sources[each] or next(filter(None, map(sources.get, needs(each))), frozenset())
    else:
        # A weight's forward use meets fewer feeds than its gradient, which also meets the labels.
        labels = fed.difference(*(min(met, key=len) for met in uses.values()))
        if not any(labels & sources[each] for each in order if each not in fed and each not in dropped) or not uses:
            cause = "this is a training graph, and its edges do not tell the model from the loss"
            raise EdgemeterError(name, cause, "Export a SavedModel or a frozen graph")
        dropped.update(each for each in order if labels & sources[each])
    kept = [each for each in order if sources[each] and each not in dropped]
    consumed = {other for each in kept for other in needs(each)}
    ways_back = [nodes[each] for each in order if nodes[each].op.endswith("NextIteration")]
    consumed.update(producer(edge) for node in ways_back for edge in node.input[:1])
    consumed.update(edge[1:] for each in kept for edge in nodes[each].input if edge.startswith("^"))

    def is_plumbing(each: str) -> bool:
        op = nodes[each].op
        passes_on = op == "Identity" and any(nodes[other].op in _PLUMBING for other in needs(each)[:1])
        return op in _PLUMBING or op in _SHAPE_ONLY or passes_on

    ends = [each for each in kept if not (each in consumed or each in fed or loops[each] or is_plumbing(each))]
    # A loop's unused results are its counters and spare state, and so is a variable's new value, unless they are all.
    spare = {other for each in order if changes_variable(nodes[each].op) for other in needs(each)}
    if not (outputs := [each for each in ends if not nodes[each].op.endswith("Exit") and each not in spare] or ends):
        raise EdgemeterError(
            name, "no op in the graph depends on an input", "Export it with a placeholder or signature"
        )
    return Ends({each: each for each in feeds if nodes[each].op.startswith("Placeholder")}, {o: o for o in outputs})


def changes_variable(op: str) -> bool:
    return bool(_OPTIMIZERS.fullmatch(op) or _UPDATES.fullmatch(op))


def is_feed(op: str) -> bool:
    return bool(_FEEDS.fullmatch(op))


def _rank(node: Any) -> int:
    return len(node.attr["shape"].shape.dim) if "shape" in node.attr else 0
