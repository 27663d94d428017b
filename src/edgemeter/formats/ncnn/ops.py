"""ncnn's layer types, and the numbers by which their parameters choose an op."""

from itertools import permutations

from edgemeter.graph.ops import Op


def _numbered(names: str) -> list[Op]:
    return list(map(Op, names.split()))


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
    "abs neg floor ceil square sqrt rsqrt exp log sin cos tan asin acos atan reciprocal tanh log round floor"
)
BINARY_OPS = _numbered("add sub mul div maximum minimum pow sub div pow atan2 atan2")
ELTWISE_OPS = _numbered("mul add maximum")
REDUCTIONS = _numbered("sum sum sum mean reduce_max reduce_min reduce_prod reduce_norm reduce_norm sum sum")
# That a convolution or a dense layer applies to its result.
ACTIVATIONS = [None, *_numbered("relu leaky_relu clip sigmoid mish hard_swish")]
RESIZE_MODES = ["", "nearest", "linear", "cubic"]
# By rank, without the batch.
PERMUTATIONS = {rank: list(permutations(range(1, rank + 1))) for rank in range(1, 5)}
