"""What `quantize` must be able to show before it writes: that the result is quantized, and that it agrees."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import Sample
from edgemeter.prepare.quantization.layers import Layer
from edgemeter.prepare.quantization.quantizer import quantizer_of
from edgemeter.records.errors import EdgemeterError

_LEAST_SHARE = 0.1  # of the weights that were to be quantized
_LEAST_AFTER_SEARCH = 0.5  # of the weights, or else of the multiply-adds
_LEAST_SAMPLES = 4  # that are held out
_INTEGERS = ("int8", "uint8", "int4", "uint4", "int16", "uint16")


def _weights(nodes: Iterable[Node]) -> int:
    """The elements of their float matrices."""
    tensors = (tensor for node in nodes for tensor in node.inputs if tensor.constant and tensor.dtype == "float32")
    return sum({(x.name, x.slot): x.size for x in tensors if sum(size > 1 for size in x.shape or ()) > 1}.values())


def size_of(graph: Graph) -> int:
    return sum(map(os.path.getsize, graph.files()))


def is_quantized(graph: Graph) -> bool:
    return any(
        tensor.constant and tensor.dtype in ("int8", "uint8", "int4") and tensor.size > 16
        for node in graph.walk()
        for tensor in node.inputs
    )


def check_float(graph: Graph, kind: str) -> None:
    weights = [tensor for node in graph.walk() for tensor in node.inputs if tensor.constant and tensor.size > 16]
    halves, floats = (sum(t.size for t in weights if t.dtype == dtype) for dtype in ("float16", "float32"))
    if is_quantized(graph) or (halves > floats and (kind == "fp16" or not quantizer_of(graph).takes_float16)):
        raise EdgemeterError(graph.name, "it is quantized already", "Start from the float32 model")
    if any(tensor.sparse for tensor in weights):
        cause = "its weights are sparse, which no quantizer takes"
        raise EdgemeterError(graph.name, cause, "Start from the dense model")


def _narrow_tensors(graph: Graph, kind: str) -> int:
    types = ("float16",) if kind == "fp16" else _INTEGERS
    return sum(each.dtype in types for node in graph.walk() for each in (*node.inputs, *node.outputs))


def check_quantized(before: Graph, after: Graph, kind: str, left: int, skipped: Sequence[Node]) -> None:
    """`left` counts the result's float weights, and `skipped` are the ops that the user left in float."""
    total = _weights(before.walk())
    wanted = total - _weights(skipped)
    if _narrow_tensors(after, kind) <= _narrow_tensors(before, kind):
        cause = f"nothing in it can be quantized to {kind}" + (", with those ops skipped" if skipped else "")
    elif total - left < _LEAST_SHARE * wanted and wanted:
        cause = f"only {max(total - left, 0) / total:.1%} of its weights can be quantized to {kind}"
    else:
        return
    others = " or ".join(f"--to {each}" for each in ("int8", "dynamic", "fp16") if each != kind)
    fix = "skip fewer ops" if skipped and not wanted else f"try {others}"
    raise EdgemeterError(before.name, cause, f"Nothing was written; {fix}")


def is_mostly_quantized(layers: Sequence[Layer], in_float: Sequence[Layer], *, by_work: bool = False) -> bool:
    """By its weights or by its multiply-adds. `by_work` goes by those alone."""
    counts: list[Callable[[Layer], int]] = [lambda layer: layer.work, *[lambda layer: layer.weights] * (not by_work)]
    shares = [sum(map(count, in_float)) / total for count in counts if (total := sum(map(count, layers)))]
    return 1 - min(shares, default=len(in_float) / (len(layers) or 1)) >= _LEAST_AFTER_SEARCH


def check_enough_samples(graph: Graph, task: str, wanted: float, used: list[Sample], held_out: list[Sample]) -> None:
    """A share of samples is shown only if one miss among them would still meet it. A similarity has finer steps."""
    distinct = len(set(map(_digest, held_out)) - set(map(_digest, used)))
    needed = _LEAST_SAMPLES
    if task != "embedding":
        if wanted == 1:
            raise EdgemeterError(graph.name, "no samples can show an agreement of 100%", "Lower --min-agreement")
        needed = max(needed, math.ceil(round(1 / (1 - wanted) / _answers(graph, task), 6)))
    if distinct < needed:
        cause = f"an agreement of {100 * wanted:g}% takes {needed} distinct held-out samples to show, and there are"
        fix = f"Nothing was written; give {2 * needed} or more with --data, or lower --min-agreement"
        raise EdgemeterError(graph.name, f"{cause} {distinct}", fix)


def _answers(graph: Graph, task: str) -> int:
    """In one sample: a class for each of its rows, tokens or pixels."""
    shape = graph.outputs[0].shape
    long = [size for size in shape or () if size > 1]
    return math.prod(long) // max(long) if task == "classifier" and long else 1


def _digest(sample: Sample) -> bytes:
    parts = (repr(x.tolist()).encode() if x.dtype.kind == "O" else np.ascontiguousarray(x).tobytes() for x in sample)
    return hashlib.sha256(b"".join(parts)).digest()
