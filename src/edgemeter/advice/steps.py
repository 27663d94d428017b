"""The edits that a model can take, each kind as a series from the mildest step to the most drastic."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from edgemeter.diagnosis.tree import stages
from edgemeter.editing.editor import Edit, Editor
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import some

_WIDTHS = [each / 20 for each in range(19, 4, -1)]
_LEAST_SIDE, _LEAST_LENGTH, _MOST_DROPPED = 0.5, 0.25, 0.7
_STAGES = 2


class Step(NamedTuple):
    words: str
    edit: Edit
    guess: float  # of the share of the time that is left, which only steers the search


Series = list[Step]


def lengths(editor: Editor) -> Series:
    old = editor.lengths
    if not editor.plain.sides:
        step = 1 << max(int(old[0] / 12).bit_length() - 1, 1) if old else 1
        sizes = range((old[0] - 1) // step * step, int(old[0] * _LEAST_LENGTH) - 1, -step) if old else ()
        return [Step(f"sequence length {old[0]} -> {size}", Edit(lengths=(size,)), size / old[0]) for size in sizes]
    step = 16 if max(old) > 128 else 8 if max(old) > 48 else 4
    found = []
    for cut in range(step, int(max(old) * (1 - _LEAST_SIDE)) + 1, step):
        new = tuple(each - round(cut * each / max(old) / step) * step for each in old)
        words = "input size " + " -> ".join("x".join(map(str, each)) for each in (old, new))
        found.append(Step(words, Edit(lengths=new), new[0] * new[-1] / old[0] / old[-1]))
    return found


def _narrowing(editor: Editor, where: str, layers: frozenset[str], share: float) -> Series:
    """Steps that come to the same widths are one."""
    distinct: dict[tuple[int, ...], Step] = {}
    for width in _WIDTHS:
        edit = Edit(width=width, layers=layers)
        if units := tuple(unit for _, unit in editor.plain.units(edit)):
            distinct.setdefault(units, Step(f"width{where} x{width:g}", edit, 1 - share * (1 - width**1.4)))
    return list(distinct.values())


def widths(editor: Editor) -> Series:
    return _narrowing(editor, "", frozenset(), 1.0)


def peak_widths(editor: Editor, layers: frozenset[str]) -> Series:
    return _narrowing(editor, " of the layers with the largest tensors", layers, 1.0) if layers else []


def stage_widths(editor: Editor, base: Prediction) -> Iterator[Series]:
    """Of the costliest stages. In a model that names no modules, a stage is the layers at one resolution."""
    parts = {each.module: each.kernels for each in stages(base.kernels)}
    if len(parts) < 2 or sum(map(len, parts.values())) < len(base.kernels) / 2 or len(parts) > len(base.kernels) / 3:
        parts = defaultdict(list)
        for kernel in (kernel for kernel in base.kernels if len(kernel.shape or ()) == 4 and editor.plain.sides):
            parts[f"the layers {(kernel.shape or ())[2]} across"].append(kernel)
    shares = {name: sum(each.latency_ms for each in own) / base.latency_ms for name, own in parts.items()}
    for name in sorted(shares, key=lambda each: -shares[each])[: _STAGES * (len(parts) > 1)]:
        layers = frozenset(each for kernel in parts[name] for each in (kernel.name, *kernel.fused))
        yield _narrowing(editor, f" of {name}", layers, shares[name])


def blocks(editor: Editor, base: Prediction) -> Series:
    """The slowest first, so that the fewest go. Of equal ones, the later first."""
    times: defaultdict[str, float] = defaultdict(float)
    for kernel in base.kernels:
        times[kernel.name] += kernel.latency_ms / base.latency_ms
    shares = {name: sum(times[each] for each in {node.name for node in x.nodes}) for name, x in editor.blocks.items()}
    order = sorted(shares, key=lambda name: round(shares[name], 3))[::-1]
    order = [name for name in order if shares[name] < _MOST_DROPPED][: round(len(order) * _MOST_DROPPED)]
    found = []
    for count, saved in enumerate(accumulate(map(shares.__getitem__, order)), 1):
        dropped = [name for name in shares if name in order[:count]]
        found.append(Step(f"drop {some(dropped, 12)}", Edit(dropped=tuple(dropped)), max(1 - saved, 0.05)))
    return found
