"""Putting named nodes in running order."""

from collections.abc import Callable, Iterable

from edgemeter.graph.model import DamagedModel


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
