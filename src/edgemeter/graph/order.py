"""The running order of nodes."""

from collections.abc import Callable, Iterable

from edgemeter.graph.model import DamagedModel, Node, Tensor


def running_order(roots: Iterable[str], needs: Callable[[str], Iterable[str]]) -> list[str]:
    """`roots` and all that they need, each after what it needs. A cycle raises DamagedModel."""
    done: dict[str, None] = {}
    for root in roots:
        stack, entered = [(root, iter(needs(root)))], {root}
        while stack and root not in done:
            name, rest = stack[-1]
            wanted = next((each for each in rest if each not in done), None)
            if wanted is None:
                done[name] = None
                stack.pop()
            elif wanted in entered:
                raise DamagedModel(f"{wanted!r} depends on itself")
            else:
                entered.add(wanted)
                stack.append((wanted, iter(needs(wanted))))
    return list(done)


def check_order(nodes: Iterable[Node]) -> None:
    """For a format that lists its ops in running order. Only a custom op may work in place."""
    read: set[Tensor] = set()
    for node in nodes:
        read.update(node.inputs)
        if not read.isdisjoint(node.outputs) and node.op.family != "opaque":
            raise DamagedModel(f"the {node.source_op} {node.name} writes a tensor that was already read")
