"""TensorFlow 2's loops: how often they turn, and the lists that they read and fill.

A list is kept as the tensor that stacking it would give.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from edgemeter.graph.model import Node, Tensor, checked_shape
from edgemeter.graph.ops import Op

MAX_TRIPS = 1 << 24

State = Sequence[Tensor]


def count_trips(
    start: State, goes_on: Callable[[State], Tensor], step: Callable[[State], State]
) -> tuple[int | None, list[Tensor]]:
    """The number of turns, where counters with a fixed step decide it, and the state as any turn may see it."""
    first = step(start)
    second = step(first)
    state, steps = [], []
    for before, after, later in zip(start, first, second, strict=True):
        values = [before.value, after.value, later.value]
        counts = all(value is not None and value.shape == () and value.dtype.kind == "i" for value in values)
        steps.append(
            int(after.value - before.value) if counts and 2 * after.value == before.value + later.value else None
        )
        filled = before.shape is None or before.dtype == "variant"
        state.append(
            before if after is before else Tensor(before.name, after.shape if filled else before.shape, after.dtype)
        )

    def continues(turn: int) -> bool | None:
        moved = [
            replace(tensor, value=(first.value + size * turn).astype(first.dtype)) if size is not None else tensor
            for tensor, first, size in zip(state, start, steps, strict=True)
        ]
        value = goes_on(moved).value
        return None if value is None else bool(value.all())

    low, high = -1, 0  # it goes on at `low`, and may stop at `high`
    while (answer := continues(high)) and high < MAX_TRIPS:
        low, high = high, 2 * high + 1
    while answer is False and high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if continues(middle) else (low, middle)
    return high if answer is False else None, state


def list_op(name: str, kind: str, inputs: list[Tensor]) -> tuple[list[Node], list[Tensor]] | None:
    """The nodes and results of an op on a list. None for any other op."""
    if kind == "TensorListFromTensor" or (kind == "TensorListStack" and inputs[0].dtype != "variant"):
        return [], inputs[:1]
    if kind in ("TensorListReserve", "EmptyTensorList"):
        count = inputs[1].value if kind == "TensorListReserve" else None
        return [], [Tensor(name, None if count is None else checked_shape([int(count)]), "variant")]
    if kind not in ("TensorListGetItem", "TensorListSetItem") or not inputs[0].shape:
        return None
    whole = inputs[0]
    if kind == "TensorListGetItem":
        item = Tensor(name, None if whole.dtype == "variant" else whole.dims[1:], whole.dtype)
        return [Node(name, Op.SLICE, kind, (whole,), (item,))], [item]
    item = inputs[2]
    result = Tensor(name, None if item.shape is None else (whole.dims[0], *item.shape), item.dtype)
    return [Node(name, Op.SLICE, kind, (item,), (replace(item, name=name, value=None, constant=False),))], [result]
