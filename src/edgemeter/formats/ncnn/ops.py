"""ncnn's layer types, and the numbers by which their parameters choose an op."""

from collections.abc import Sequence
from itertools import permutations
from typing import TypeVar

from edgemeter.graph.ops import Op

T = TypeVar("T")


def _numbered(names: str) -> list[Op]:
    return list(map(Op, names.split()))


def chosen(choices: Sequence[T], number: int) -> T:
    """A number past the list is from a later ncnn, so the layer is an unknown op and not a damaged one."""
    if number >= len(choices):
        raise NotImplementedError
    return choices[number]


UNARY_LAYERS = {
    "ReLU": Op.RELU,
    "Clip": Op.CLIP,
    "Sigmoid": Op.SIGMOID,
    "TanH": Op.TANH,
    "Swish": Op.SILU,
    "HardSwish": Op.HARD_SWISH,
    "HardSigmoid": Op.HARD_SIGMOID,
    "GELU": Op.GELU,
    "Erf": Op.ERF,
    "ELU": Op.ELU,
    "SELU": Op.SELU,
    "CELU": Op.CELU,
    "Mish": Op.MISH,
    "Softplus": Op.SOFTPLUS,
    "AbsVal": Op.ABS,
    "Exp": Op.EXP,
    "Log": Op.LOG,
}
NORMS = {
    "LayerNorm": Op.LAYER_NORM,
    "RMSNorm": Op.RMS_NORM,
    "InstanceNorm": Op.INSTANCE_NORM,
    "GroupNorm": Op.GROUP_NORM,
    "Normalize": Op.L2_NORM,
}
UNARY_OPS = _numbered(
    "abs neg floor ceil square sqrt rsqrt exp log sin cos tan asin acos atan reciprocal tanh log round floor "
    "sign exp sinh log cosh log log log"  # the inverse hyperbolic functions are logarithms
)
BINARY_OPS = _numbered(
    "add sub mul div maximum minimum pow sub div pow atan2 atan2 mod mod pow floor_div floor_div mod mod"
)
ELTWISE_OPS = _numbered("mul add maximum")
REDUCTIONS = _numbered("sum sum sum mean reduce_max reduce_min reduce_prod reduce_norm reduce_norm sum sum")
# That a convolution or a dense layer applies to its result.
ACTIVATIONS = [None, *_numbered("relu leaky_relu clip sigmoid mish hard_swish")]
RESIZE_MODES = ["", "nearest", "linear", "cubic"]
# By rank, without the batch.
PERMUTATIONS = {rank: list(permutations(range(1, rank + 1))) for rank in range(1, 5)}
