"""What a user should know about a quantized model."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.quantization.quantizer import quantizer_of
from edgemeter.records.errors import some

_WORTH_NAMING = 1024  # weights that stay in float
_LOW_AGREEMENT = 0.95


def on_agreement(agreement: float | None) -> Iterator[str]:
    if agreement is not None and agreement < _LOW_AGREEMENT:
        fix = "--min-agreement 0.98 would leave the layers that cause this in float"
        yield f"it agrees with its float form on only {agreement:.0%}; {fix}"


def on_size(before: Graph, size: int, left: Counter[str], has_skipped: bool) -> Iterator[str]:
    """`left` counts the weights that are still float, by the type of op that reads them."""
    if left.total() >= _WORTH_NAMING:
        where = some([f"{op} ({count:,})" for op, count in left.most_common()])
        why = f"their ops {'were skipped or are' if has_skipped else 'are'} of a kind that the quantizer does not take"
        yield f"{left.total():,} weights were left in float32, because {why}: {where}"
    elif size >= 0.95 * sum(map(os.path.getsize, before.files())):
        yield "the result is no smaller: few of its bytes are weights that were quantized"


def on_result(before: Graph, after: Graph, kind: str, nodes: Sequence[Node], skipped: int) -> Iterator[str]:
    if skipped:
        yield f"{skipped} op{'s' if skipped > 1 else ''} left in float"
    has_branches = any(node.op in (Op.IF, Op.LOOP) for node in nodes)
    if kind == "int8" and has_branches and not quantizer_of(before).calibrates_branches:
        yield "inside branches and loops only the weights are int8, since the calibrator does not enter them"
    ends = zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True)
    if any(old.dtype != new.dtype for old, new in ends):
        yield "inputs or outputs are integers now: real = scale * (stored - zero point)"
