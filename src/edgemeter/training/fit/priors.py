"""What each kind of kernel is expected to cost before any timing is seen.

A table of whole networks says little about some kernels and nothing about others. So each term of a cost model
draws on a resource of the device, such as arithmetic or memory traffic, and terms that share one move together.
"""

from collections.abc import Sequence
from typing import NamedTuple

from edgemeter.graph.ops import OPS
from edgemeter.training.fit.shrinkage import Effect, Prior, prior_over


class Term(NamedTuple):
    kind: str
    feature: str
    resource: str
    cost: float  # of one unit of the feature, where a multiply-add in a convolution costs about 1


_CALL = {"calls": ("call", 1e4)}
_STREAM = {**_CALL, "reads": ("stream", 2), "writes": ("stream", 1), "runs": ("loop", 2)}
_IMAGE = {**_CALL, "reads": ("image", 2), "writes": ("image", 2), "columns": ("channel", 10)}
_PRODUCT = {
    **_IMAGE,
    "depth": ("channel", 10),
    "wide_writes": ("image", 0.5),
    "runs": ("loop", 5),
    # The fit finds out which tiles the device pads its work to.
    "macs": ("arithmetic", 0.2),
    "macs_n4_k4": ("arithmetic", 0.2),
    "macs_n8_k4": ("arithmetic", 0.2),
    "macs_n16": ("arithmetic", 0.1),
    "macs_n32": ("arithmetic", 0.03),
    "macs_n8_m8": ("arithmetic", 0.1),
    "macs_n16_m16": ("arithmetic", 0.05),
    "macs_n8_w8": ("arithmetic", 0.03),
    "macs_n8_w16": ("arithmetic", 0.02),
    # Too few results to fill a GPU, each of which takes its sum in sequence.
    "macs_few_rows": ("occupancy", 0.05),
    "reduction": ("sequence", 10),
    # Work that is split, or waits, because its data outgrows the fast memory.
    "macs_large_traffic": ("spill", 0.05),
    "macs_large_matrix": ("spill", 0.02),
    "macs_long_sum": ("spill", 0.03),
    "macs_large_band": ("spill", 0.03),
    "matrix_elements": ("weights", 3),
    "large_matrix_elements": ("weights", 1),
}
_WINDOW = {
    **_PRODUCT,
    "window_reads": ("patches", 2),
    "large_window_reads": ("patches", 1),
    "taps_visited": ("loop", 5),
    "macs_inside": ("arithmetic", 0.1),
    "macs_strided": ("arithmetic", 0.02),
    "macs_by_span": ("spill", 0.004),
}
_DEPTHWISE = {
    **_IMAGE,
    "macs": ("depthwise", 1),
    "macs_n4": ("depthwise", 1),
    "macs_inside": ("depthwise", 1),
    "macs_n16": ("depthwise", 0.3),
    "macs_strided": ("depthwise", 0.3),
    "taps_visited": ("loop", 5),
    "matrix_elements": ("depthwise weights", 3),
    "strided_columns": ("strided channel", 10),
}
_POOL = {
    **_CALL,
    "sliding_elements": ("stream", 1),
    "sliding_macs": ("pooling", 2),
    "pooled_reads": ("global pooling", 3),
    "pooled_taps": ("pooling sequence", 10),
}
_COPY = {
    **_CALL,
    "reads": ("copy", 1),
    "writes": ("copy", 1),
    "unaligned_elements": ("copy", 0.5),
    "large_elements": ("copy", 0.5),
    "runs": ("loop", 2),
}
_FAMILIES: dict[str, dict[str, tuple[str, float]]] = {
    "pool": _POOL,
    "reduce": {**_CALL, "reads": ("reduction", 10)},
    "copy": _COPY,
    "rearrange": _COPY,
    "reshape": {"calls": ("call", 5e3), "writes": ("copy", 1)},
    "lrn": {**_STREAM, "macs": ("pooling", 4)},
    "detection": {**_CALL, "macs": ("stream", 20)},
    "run": {"calls": ("run", 1e5), "reads": ("run", 0.3)},
}
# How many plain passes over its data an op is worth.
_PASSES = {
    **dict.fromkeys(("hard_swish", "sqrt", "div", "transpose"), 2),
    **dict.fromkeys(("sigmoid", "resize", "layer_norm"), 4),
    **dict.fromkeys(("softmax", "pow", "top_k", "fft"), 8),
}

# Kinds that every fitted predictor prices, seen or not. All other ops have a stand-in among them.
_ALWAYS = """
conv/pointwise conv/window conv/narrow conv/grouped depthwise_conv/taps9 dense/vector dense/ max_pool/ average_pool/
lrn/ add/same add/row add/scalar mul/same mul/row mul/scalar div/same pow/scalar relu/ hard_swish/ sigmoid/ sqrt/
softmax/ layer_norm/ top_k/ fft/ mean/outer resize/linear transpose/swap reshape/ slice/ concat/ detection_postprocess/
"""
ALWAYS = (*(kind.replace("/", "/float32/") for kind in _ALWAYS.split()), "run/any/")


def work_class(kind: str) -> str:
    """Kinds of one class run much the same code."""
    op, _, variant = kind.split("/")
    family = OPS[op].family
    if family in ("matmul", "recurrent"):
        return "vector" if variant == "vector" or family == "recurrent" else "conv"
    if family == "conv":
        return "depthwise_conv" if op == "depthwise_conv" else "conv"
    return "elementwise" if family in ("unary", "binary") else family


def terms_of(kind: str) -> list[Term]:
    op, _, variant = kind.split("/")
    group = work_class(kind)
    if group == "conv":
        found = _WINDOW if OPS[op].family == "conv" and variant != "pointwise" else _PRODUCT
    elif group == "vector":
        found = {**_CALL, "macs": ("matrix", 2)}
    else:
        found = _DEPTHWISE if group == "depthwise_conv" else _FAMILIES.get(group, _STREAM)
    passes = _PASSES.get(op, 1)
    return [Term(kind, name, use, cost * (passes if use == "stream" else 1)) for name, (use, cost) in found.items()]


def physical_priors(terms: Sequence[Term]) -> list[Prior]:
    """A firm, a middling and a loose prior. Whole networks leave much open, and the mean of three fits is steadier."""
    return [
        prior_over(
            [term.cost for term in terms],
            Effect([term.resource for term in terms], resource, skew=resource_skew),
            Effect([term.kind.split("/")[1] for term in terms], 0.5, skew=0.01),
            Effect([(work_class(term.kind), term.feature) for term in terms], 1.0, skew),
            Effect([(term.kind.rpartition("/")[0], term.feature) for term in terms], own, skew),
            Effect([(term.kind, term.feature) for term in terms], own / 3, skew),
        )
        for resource, resource_skew, own, skew in ((1.0, 1.0, 0.2, 2.0), (1.5, 0.5, 0.3, 2.0), (2.0, 0.3, 0.4, 1.0))
    ]
