"""The ops that are left in float: those that `--skip` names, and the search for those that it should name."""

import re
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from shlex import quote

from edgemeter.graph.model import Node
from edgemeter.records.errors import EdgemeterError

_SEARCH_S = 90.0
_MAX_NAMES = 8  # in a message
_PLACES = re.compile(r"@[0-9]{1,9}(-[0-9]{1,9})?(,[0-9]{1,9}(-[0-9]{1,9})?)*")


def matcher(patterns: Sequence[str]) -> Callable[[str], list[str]]:
    """The patterns that a name meets: each is a name, a scope or a glob."""
    return lambda name: [
        p for p in patterns if name == p or name.startswith(f"{p.rstrip('/')}/") or fnmatchcase(name, p)
    ]


def skipped_nodes(model: str, nodes: Sequence[Node], patterns: Sequence[str], option: str = "--skip") -> list[Node]:
    """By an op's name, type or place, or by the name of one of its results or weights."""
    meets, used, found = matcher(patterns), set(), []
    types = {pattern.lower(): pattern for pattern in patterns}
    spans = [(each, span) for each in patterns if _PLACES.fullmatch(each) for span in _spans(each)]
    for place, node in enumerate(nodes, 1):
        tensors = [*node.outputs, *(tensor for tensor in node.inputs if tensor.constant)]
        names = [
            part for name in (node.name, *(tensor.name for tensor in tensors)) for part in (name, *name.split(";"))
        ]
        met = [p for name in names for p in meets(name)] + [
            types[k] for k in (node.op, node.source_op.lower()) if k in types
        ]
        met += (pattern for pattern, span in spans if place in span)
        used.update(met)
        found += [node] if met else []
    for pattern in (pattern for pattern in patterns if pattern not in used):
        raise EdgemeterError(model, f"{option} {pattern} matches no op", "Give an op's name, scope or type, or a glob")
    return found


def _spans(places: str) -> list[range]:
    ends = (part.split("-") for part in places[1:].split(","))
    return [range(int(each[0]), int(each[-1]) + 1) for each in ends]


def as_places(places: Sequence[int]) -> str:
    """A pattern such as `@3-5,9`. The first op is at 1."""
    runs = ([place for _, place in run] for _, run in groupby(enumerate(sorted(places)), lambda x: x[1] - x[0]))
    return "@" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def culprits(nodes: Sequence[Node], passes: Callable[[list[str]], bool]) -> list[str] | None:
    """A few `--skip` patterns with which the check `passes`: the names of ops, or if those are many, their types.

    None if only leaving every op in float will do.
    """
    deadline = time.monotonic() + _SEARCH_S

    def in_time(patterns: list[str]) -> bool:
        return time.monotonic() < deadline and passes(patterns)

    # The ops nearest the outputs are suspected first, and those with large weights last: quantizing is for them.
    backwards = nodes[::-1]
    nodes = sorted(backwards, key=lambda node: sum(t.size for t in node.inputs if t.constant and t.shape) > 1024)
    every = list(dict.fromkeys(node.source_op for node in nodes))
    types = _fewest(every, [], in_time)
    names = _fewest(list(dict.fromkeys(node.name for node in nodes if node.source_op in types)), [], in_time)
    if len(names) >= len({node.name for node in nodes}):
        return None
    return names[::-1] if len(names) <= _MAX_NAMES else types if len(types) < len(every) else None


def _fewest(candidates: list[str], kept: list[str], passes: Callable[[list[str]], bool]) -> list[str]:
    """Of `candidates`, which pass together with `kept`, a part that has none to spare. It prefers the earlier ones."""
    if len(candidates) < 2:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    if passes(kept + first):
        return _fewest(first, kept, passes)
    second = _fewest(second, kept + first, passes)
    return second if passes(kept + second) else _fewest(first, kept + second, passes) + second


def as_options(patterns: Sequence[str]) -> str:
    return " ".join(f"--skip{'=' if pattern.startswith('-') else ' '}{quote(pattern)}" for pattern in patterns)
