"""The doubts in which two models differ, which could hide a change in their latency."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from edgemeter.diagnosis.layers import Result
from edgemeter.graph.model import Graph, Node, Shape
from edgemeter.records.doubts import Code, Doubt, of_kind
from edgemeter.records.errors import some

# Whether these hold for the base says nothing of the ratio, or can only make the new model look slower than it is.
_HARMLESS_IN_BASE: tuple[Code, ...] = ("unsupported_op", "near_ram", "past_context")
# The work that these hide can grow with any change to the model.
_HIDE_CHANGES: tuple[Code, ...] = ("data_dependent_size", "unchecked_shapes")
_SAME = 1e-3  # of two shares of the time


class _Work(NamedTuple):
    """An op whose time is unknown. Of two with the same function, the one with smaller inputs is no slower."""

    function: tuple[object, ...]
    shapes: tuple[Shape | None, ...]

    def covers(self, other: "_Work") -> bool:
        return self.function == other.function and all(map(_is_no_smaller, self.shapes, other.shapes))


def _is_no_smaller(own: Shape | None, other: Shape | None) -> bool:
    if own is None or other is None:
        return own == other
    return len(own) == len(other) and all(a >= b for a, b in zip(own, other, strict=True))


def _work(node: Node) -> _Work:
    """A loop's count and a branch's condition are among its small constants."""
    bodies = tuple(tuple(map(_work, body.nodes)) for body in node.bodies)
    counts = tuple(tensor.value.tobytes() for tensor in node.inputs if tensor.value is not None and tensor.size == 1)
    settings = repr(node.attrs), counts if bodies else node.settings
    types = tuple(tensor.dtype for tensor in node.inputs)
    return _Work((node.source_op, settings, types, bodies), tuple(tensor.shape for tensor in node.inputs))


def _unknown_work(graph: Graph, ops: Sequence[str]) -> Counter[_Work]:
    def holds(node: Node) -> bool:
        return node.source_op in ops or any(holds(inner) for body in node.bodies for inner in body.nodes)

    return Counter(map(_work, filter(holds, graph.nodes)))


def _added_ops(graphs: Sequence[Graph], base: Result, new: Result) -> Iterator[Doubt]:
    before, after = (_unknown_work(x, getattr(y, "unsupported", ())) for x, y in zip(graphs, (base, new), strict=True))
    spare, added = before - after, Counter[str]()
    for work, count in (after - before).items():
        for other in filter(lambda each: each.covers(work), spare):
            taken = min(count, spare[other])
            count, spare[other] = count - taken, spare[other] - taken
        added[str(work.function[0])] += count
    names = {op for op in getattr(new, "unsupported", ()) if op not in getattr(base, "unsupported", ())}
    if ops := sorted(names | set(+added)):
        message = f"the new model has more or other {some(ops)} ops than its base, and their time is unknown"
        yield Doubt("unsupported_op", f"{message}; measure both with --device, or give --op-cost OP=MS", "unbounded")


def differing(graphs: Sequence[Graph], base: Result, new: Result, *, has_changes: bool) -> list[Doubt]:
    before, after = ({doubt.identity: doubt for doubt in each.doubts} for each in (base, new))
    found = [*(_of("the new model", doubt) for doubt in of_kind("certain", new.doubts)), *_added_ops(graphs, base, new)]
    for identity, doubt in (before | after).items():
        side = "the new model" if identity in after else "the base"
        is_shared = identity in before and identity in after
        if doubt.kind == "bounded":
            shares = [_rise(before.get(identity), base), _rise(after.get(identity), new)]
            found += [_of(side, doubt)] if max(shares) - min(shares) > _SAME else []
        elif doubt.kind == "certain" or doubt.code == "unsupported_op":
            continue
        elif is_shared:
            found += [_of("both models", doubt)] if has_changes and doubt.code in _HIDE_CHANGES else []
        elif identity in after or doubt.code not in _HARMLESS_IN_BASE:
            found.append(_of(side, doubt))
    return found


def _rise(doubt: Doubt | None, found: Result) -> float:
    return doubt.rise_ms / found.latency_ms if doubt and found.latency_ms else 0.0


def _of(side: str, doubt: Doubt) -> Doubt:
    return replace(doubt, message=f"in {side}, {doubt.message}")


def worst_ratio(base: Result, new: Result) -> float:
    """The most that the doubts with a bound allow. One that both have is at the same end of its range in each."""
    before, after = ({doubt.identity: doubt for doubt in of_kind("bounded", each.doubts)} for each in (base, new))
    ends = [list(zip(_ends(before.get(key)), _ends(after.get(key)), strict=True)) for key in before | after]
    base_ms, new_ms = base.latency_ms or 0.0, new.latency_ms or 0.0
    ratio = new_ms / base_ms
    while True:  # Dinkelbach's method: each round picks the ends that most exceed the ratio so far
        chosen = [max(pair, key=lambda end: end[1] - ratio * end[0]) for pair in ends]
        higher = (new_ms + sum(end[1] for end in chosen)) / (base_ms + sum(end[0] for end in chosen))
        if higher <= ratio:
            return ratio
        ratio = higher


def _ends(doubt: Doubt | None) -> tuple[float, float]:
    return (-doubt.fall_ms, doubt.rise_ms) if doubt else (0.0, 0.0)
