"""TensorFlow 1's control flow, which is spelled with Switch, Merge, Enter and Exit among the other ops."""

from collections.abc import Callable
from typing import Any

from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op

Read = Callable[[], tuple[list[Node], list[Tensor]]]


class Frames:
    """Collects a graph's nodes. Branches that can't be taken are dropped, and each loop becomes one op."""

    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self.nodes: list[Node] = []
        self._dead: set[Tensor] = set()
        self._inside: dict[Tensor, tuple[str, ...]] = {}  # the frames around a tensor, outermost first
        self._loops: dict[str, Node] = {}

    def step(self, name: str, proto: Any, inputs: list[Tensor], read: Read) -> list[Tensor]:
        """The results of one node. `read` gives those of an ordinary op."""
        kind = proto.op.removeprefix("Ref")
        live = [tensor for tensor in inputs if tensor not in self._dead]
        if len(live) < (1 if kind == "Merge" else len(inputs)):
            return [self._never(name)]
        frames = max((self._inside.get(tensor, ()) for tensor in live), key=len, default=())
        if kind == "Enter":
            frames += (proto.attr["frame_name"].s.decode("utf-8", "replace"),)
            loop = self._loops.setdefault(frames[0], Node(frames[0], Op.UNKNOWN, "While", (), ()))
            loop.inputs += tuple(live) if len(frames) == 1 else ()
        if frames:
            return [self._in_loop(name, kind, frames)]
        if kind == "Switch":
            taken = inputs[1].value
            return [inputs[0] if taken is None or bool(taken.all()) == side else self._never(name) for side in (0, 1)]
        if kind == "Merge":
            return [self._merge(name, live), Tensor(f"{name}:1", (), "int32")]
        nodes, results = read()
        self.nodes += nodes
        return results

    def add_result(self, name: str, first: Tensor | None, extra: Tensor) -> None:
        """A further result of the node whose first result is `first` shares that one's fate."""
        if first in self._dead:
            self._dead.add(extra)
        elif first in self._inside:
            self._inside[extra] = self._inside[first]
        elif node := next((node for node in reversed(self.nodes) if node.name == name), None):
            node.outputs += (extra,)

    def finish(self, results: list[Tensor]) -> list[Node]:
        """The nodes that `results` need."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if node.source_op == "TensorListSetItem" or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
                needed.update(t for body in node.bodies for inner in body.walk() for t in inner.inputs)
        return kept[::-1]

    def _never(self, name: str) -> Tensor:
        self._dead.add(tensor := Tensor(name, None, "unknown"))
        return tensor

    def _in_loop(self, name: str, kind: str, frames: tuple[str, ...]) -> Tensor:
        tensor = Tensor(name, None, "unknown")
        if kind == "Exit" and len(frames) == 1:
            loop = self._loops[frames[0]]
            if loop in self.nodes:
                self.nodes.remove(loop)
            self.nodes.append(loop)  # after all that enters it
            loop.outputs += (tensor,)
        else:
            self._inside[tensor] = frames[:-1] if kind == "Exit" else frames
        return tensor

    def _merge(self, name: str, live: list[Tensor]) -> Tensor:
        if len(set(live)) == 1:
            return live[0]
        self.notes.append("a TensorFlow 1 condition depends on the data, and both of its branches were counted")
        result = Tensor(name, live[0].shape if len({tensor.shape for tensor in live}) == 1 else None, live[0].dtype)
        self.nodes.append(Node(name, Op.SELECT, "Merge", tuple(live), (result,)))
        return result
