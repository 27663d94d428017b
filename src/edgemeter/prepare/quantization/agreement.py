"""How often a quantized model gives the answer that its float form gives. `docs/preparing.md` defines it."""

import re
from collections.abc import Sequence

import numpy as np

from edgemeter.graph.model import Graph, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.graph.wiring import producers_in
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.differences import class_axis, is_real
from edgemeter.prepare.parts import parts_of
from edgemeter.records.results.preparation import Share

TASKS = ("classifier", "detector", "embedding")

_AFTER_SCORES = ops_named("reshape identity cast quantize dequantize transpose resize")
_EMBEDDING = re.compile("embed|feature|hidden|pooler", re.IGNORECASE)
_DETECTIONS, _BOX_SHIFT = 10, 0.05
_LEVEL = 0.9
_RIVALS = 5  # the top classes
_PEERS = 10  # on each side


def task_of(graph: Graph) -> str:
    """What the outputs' shapes, names and last ops suggest."""
    outputs = [tensor for tensor in graph.outputs if tensor.shape is not None]
    has_boxes = any(len(tensor.dims) >= 2 and tensor.dims[-1] == 4 and tensor.dims[-2] > 1 for tensor in outputs)
    is_joined = len(outputs) == 1 and len(outputs[0].dims) == 3 and len(parts_of(graph)[0]) > 1
    if (has_boxes and len(outputs) > 1) or is_joined:
        return "detector"
    return "classifier" if outputs and _holds_scores(graph, outputs[0]) else "embedding"


def _holds_scores(graph: Graph, tensor: Tensor) -> bool:
    if _EMBEDDING.search(tensor.name) or tensor.size == 1:
        return False
    producers = producers_in(graph)
    while (node := producers.get(tensor)) and (
        node.op in _AFTER_SCORES
        or node.op.family in ("pool", "reduce")
        or (node.op == Op.ADD and node.inputs[1].constant)
    ):
        tensor = node.inputs[0]
    return node is not None and (node.op.family in ("conv", "matmul") or node.op in (Op.SOFTMAX, Op.LOG_SOFTMAX))


def agreement(task: str, old: Sequence[Sample], new: Sequence[Sample]) -> float:
    return float(agreements(task, old, new).mean())


def agreements(task: str, old: Sequence[Sample], new: Sequence[Sample]) -> Array:
    """On each sample. Of a classifier, only the first output counts."""
    judge = {"classifier": _same_class, "detector": _same_detections, "embedding": _cosine}[task]
    return np.array([judge(*pair) for pair in zip(old, new, strict=True)])


def share_of(values: Array) -> Share:
    """The mean over samples, with its 90% interval: Wilson's where each is a hit or a miss, and else Student's."""
    from scipy import stats

    mean, count = float(values.mean()), len(values)
    if np.isin(values, (0, 1)).all() or count == 1:
        hits = round(float(values.clip(0, 1).sum()))
        low, high = stats.binomtest(hits, count).proportion_ci(_LEVEL, "wilson")
    else:
        reach = stats.t.ppf((1 + _LEVEL) / 2, count - 1) * stats.sem(values)
        low, high = max(mean - reach, -1.0 if values.min() < 0 else 0.0), min(mean + reach, 1.0)
    return Share(value=mean, low=min(float(low), mean), high=max(float(high), mean), samples=count)


def expected_agreement(task: str, old: Sequence[Sample], new: Sequence[Sample]) -> float:
    """A classifier's, with less luck in it: each sample's lead over its rivals meets the errors of its peers.

    A few hundred samples hold only a few near ties, and whether those flip is chance. 1 for any other task.
    """
    first = old[0][0]
    is_one_row = task == "classifier" and is_real(first) and first.size == max(first.shape, default=1) > 1
    if not is_one_row or any(each[0].shape != first.shape for each in (*old, *new)):
        return 1.0
    before, after = (np.nan_to_num(np.array([each[0].ravel() for each in side], float)) for side in (old, new))
    ranked = np.argsort(-before, 1)[:, :_RIVALS]
    before, after = (np.take_along_axis(each, ranked, 1) for each in (before, after))
    leads, errors = (each[:, :1] - each[:, 1:] for each in (before, after - before))
    order = np.argsort(leads[:, 0])  # errors grow or shrink with the lead, so peers are those with a like one
    peers = np.abs(np.arange(len(order))[:, None] - np.arange(len(order))) <= _PEERS
    holds = (leads[order, None] + errors[order] >= 0).all(2)
    return float(((holds * peers).sum(1) / peers.sum(1)).mean())


def relative_error(old: Sequence[Sample], new: Sequence[Sample]) -> float:
    """The root of the mean square difference, as a share of the outputs' own, with each output counting alike."""
    shares = []
    for before, after in zip(zip(*old, strict=True), zip(*new, strict=True), strict=True):
        if is_real(before[0]) and [each.shape for each in before] == [each.shape for each in after]:
            a, b = (
                np.nan_to_num(
                    np.concatenate([np.abs(x).ravel() if np.iscomplexobj(x) else x.ravel() for x in side]).astype(float)
                )
                for side in (before, after)
            )
            shares.append(np.square(a - b).sum() / (np.square(a).sum() or 1))
    return float(np.sqrt(np.mean(shares or [0.0])))


def _same_class(old: Sample, new: Sample) -> float:
    a, b = np.atleast_1d(old[0]), np.atleast_1d(new[0])
    if a.shape != b.shape or not is_real(a) or not a.size:
        return float(a.shape == b.shape and (not a.size or np.mean(a == b)))
    if (axis := class_axis(a[None])) is None:  # an image has fewer classes than its sides have pixels
        long = [i for i in range(1, a.ndim) if a.shape[i] > 1] or [0]
        axis = 1 + (min(long, key=a.shape.__getitem__) if len(long) > 2 else long[-1])
    return float(np.mean(a.argmax(axis - 1) == b.argmax(axis - 1)))


def _cosine(old: Sample, new: Sample) -> float:
    def of(a: Array, b: Array) -> float:
        if a.shape != b.shape or not is_real(a) or not a.size:
            return float(a.shape == b.shape and (not a.size or np.mean(a == b)))
        lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
        return float(np.vdot(a, b).real / lengths) if lengths else float(np.array_equal(a, b))

    return min(map(of, old, new))


def _candidates(outputs: Sample) -> tuple[Array, Array, Array] | None:
    """Boxes, classes and scores: from TFLite's post-processing op, from boxes beside scores, or from the two joined."""
    boxes = [tensor.reshape(-1, 4) for tensor in outputs if tensor.ndim >= 2 and tensor.shape[-1] == 4]
    if len(outputs) == 1 and outputs[0].ndim == 3:
        rows = outputs[0][0] if outputs[0].shape[1] > outputs[0].shape[2] else outputs[0][0].T
        boxes = [rows[:, :4]]
        outputs = [rows[:, 4:]]
    count = len(boxes[0]) if boxes else 0
    rest = [x.reshape(count, -1) for x in outputs if count and x.size and x.size % count == 0 and x.shape[-1] != 4]
    labels = [each for each in rest if each.shape[1] == 1 and np.array_equal(each, np.round(each))]
    scores = [each for each in rest if not any(each is other for other in labels)]
    if not scores:
        return None
    has_background = scores[0].shape[1] > 1 and np.allclose(scores[0].sum(1), 1, atol=0.02)
    own = scores[0][:, int(has_background) :]
    return boxes[0], labels[0][:, 0] if labels else own.argmax(1), own.max(1)


def _same_detections(old: Sample, new: Sample) -> float:
    if (before := _candidates(old)) is None or (after := _candidates(new)) is None:
        return _cosine(old, new)
    boxes, classes, scores = before
    order = np.argsort(-after[2])[: 2 * _DETECTIONS]
    best = [i for i in np.argsort(-scores)[:_DETECTIONS] if scores[i] >= scores.max() - np.ptp(scores) / 2]
    near = np.abs(boxes[best][:, None] - after[0][order]).max(2) <= _BOX_SHIFT * np.ptp(boxes)
    return float((near & (classes[best][:, None] == after[1][order])).any(1).mean())
