"""What a user should know about a quantized model."""

from collections import Counter
from collections.abc import Iterator, Sequence

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.quantization.quantizer import quantizer_of
from edgemeter.prepare.quantization.requirements import size_of
from edgemeter.prepare.quantization.steps import STATIC
from edgemeter.records.errors import some

_WORTH_NAMING = 1024  # weights that stay in float
_LOW_AGREEMENT = 0.95


def on_agreement(agreement: float | None) -> Iterator[str]:
    if agreement is not None and agreement < _LOW_AGREEMENT:
        fix = "--min-agreement 0.98 would look for a form that agrees"
        yield f"it agrees with its float form on only {agreement:.0%}; {fix}"


def on_labels(labelled: Sequence[tuple[int, Sample]]) -> Iterator[str]:
    """`labelled` has the float model's outputs."""
    offsets = Counter(int(outputs[0].argmax()) - label for label, outputs in labelled)
    for offset in (each for each in (1, -1) if offsets[each] > max(len(labelled) / 4, 2 * offsets[0], 2)):
        how = "above" if offset > 0 else "below"
        yield f"the model's class is mostly one {how} the label: check whether class 0 is a background"


def on_repairs(equalized: int) -> Iterator[str]:
    if equalized:
        yield f"channels were equalized in {equalized} place{'s' if equalized > 1 else ''}, with no change in float"


def on_size(before: Graph, size: int, left: Counter[str], has_skipped: bool) -> Iterator[str]:
    """`left` counts the weights that are still float, by the type of op that reads them."""
    if left.total() >= _WORTH_NAMING:
        where = some([f"{op} ({count:,})" for op, count in left.most_common()])
        why = f"their ops {'were skipped or are' if has_skipped else 'are'} of a kind that the quantizer does not take"
        yield f"{left.total():,} weights were left in float32, because {why}: {where}"
    elif size >= 0.95 * size_of(before):
        yield "the result is no smaller: few of its bytes are weights that were quantized"


def on_result(before: Graph, after: Graph, kind: str, nodes: Sequence[Node], skipped: int) -> Iterator[str]:
    if skipped:
        yield f"{skipped} op{'s' if skipped > 1 else ''} left in float"
    has_branches = any(node.op in (Op.IF, Op.LOOP) for node in nodes)
    if kind in STATIC and has_branches and not quantizer_of(before).calibrates_branches:
        yield "inside branches and loops only the weights are int8, since the calibrator does not enter them"
    ends = zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True)
    if any(old.dtype != new.dtype for old, new in ends):
        yield "inputs or outputs are integers now: real = scale * (stored - zero point)"
