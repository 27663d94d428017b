"""The type of each of a decoder's weights, as `llama-quantize` chooses it."""

import re

from edgemeter.formats.language.decoder import Decoder, Weights, of_layer
from edgemeter.graph.dtypes import DTYPES
from edgemeter.graph.model import Shape
from edgemeter.records.errors import UsageError

# The names that `--weights` takes, each with the type of most of its matrices.
RECIPES = {name.upper(): name for name in "f16 bf16 q8_0 q6_k q5_1 q5_0 q4_1 q4_0 q2_k iq4_nl iq4_xs".split()} | {  # noqa: SIM905
    "F32": "float32",
    "MXFP4": "q8_0",  # and its experts in 4 bits
    **dict.fromkeys(("IQ3_XS", "IQ3_S", "IQ3_M"), "iq3_s"),
    **{f"Q{bits}_K_{size}": f"q{bits}_k" for bits, sizes in ((3, "SML"), (4, "SM"), (5, "SM")) for size in sizes},
    # Other runtimes', which give every matrix one type.
    "W8A8": "q8_0",
    "W4A16": "q4_0",
    "4BIT": "q4_0",
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}
_ALIASES["MXFP4_MOE"] = "MXFP4"
_PLAIN = ("F32", "F16", "BF16", "Q8_0", "W8A8", "W4A16", "4BIT")
# For rows that are no whole number of a type's blocks.
_SMALLER_BLOCKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_SMALLER_BLOCKS |= {"iq3_s": "iq4_nl", "iq3_xxs": "iq4_nl"}

_IN_FLOAT32 = re.compile(r"ffn_gate_inp|_norm\.|conv1d|\.conv\.|_coef\.|(bias|scale|ssm_a|ssm_d)$")
_IN_16_BITS = re.compile(r"altup|laurel|per_layer_model_proj")
_VALUES = ("attn_v", "attn_qkv")


def recipe_named(name: str) -> str:
    if (found := _ALIASES.get(name.upper(), name.upper())) not in RECIPES:
        raise UsageError("--weights", f"{name!r} is not a type of weights", f"Use one of {', '.join(RECIPES)}")
    return found


def quantized(decoder: Decoder, recipe: str) -> Decoder:
    """With the types that `llama-quantize` gives when it has no importance matrix."""

    def typed(name: str, shape: Shape) -> Weights:
        if len(shape) < 2 or _IN_FLOAT32.search(name):
            return Weights(shape, "float32")
        if _IN_16_BITS.search(name) and recipe not in ("F32", "BF16"):
            return Weights(shape, "f16")
        dtype = RECIPES[recipe] if recipe in _PLAIN else _mixed(decoder, recipe, name) or RECIPES[recipe]
        choices = dtype, _SMALLER_BLOCKS.get(dtype, "f16"), "f16"
        return Weights(shape, next(each for each in choices if shape[-1] % DTYPES[each].block_elements == 0))

    weights = {name: typed(name, each.shape) for name, each in decoder.weights.items()}
    return decoder._replace(weights=weights, unknown_quantization=None)


def _mixed(decoder: Decoder, recipe: str, name: str) -> str | None:
    """The matrices that matter most get more bits."""
    if recipe == "MXFP4":
        return "mxfp4" if "_exps" in name else None
    if name == "output.weight" or (name.endswith("token_embd.weight") and "output.weight" not in decoder.weights):
        return "q6_k"
    if not name.startswith("blk."):
        return None
    _, number, part, *_ = name.split(".")
    layer, count = int(number), decoder.layers
    heads, kv_heads = (of_layer(each, 0) for each in (decoder.heads, decoder.kv_heads))
    is_shared = heads >= 4 * kv_heads > 0
    if part in _VALUES:  # these are counted among themselves, and some layers have none
        having = [i for i in range(count) if any(f"blk.{i}.{each}.weight" in decoder.weights for each in _VALUES)]
        layer, count = having.index(layer), len(having)
    if recipe.startswith("IQ3"):
        return _in_three_bits(recipe, part, layer, count, is_shared)
    is_favoured = layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2
    by_layer = dict.fromkeys(("Q4_K_M", "Q5_K_M"), "q6_k" if is_favoured else None)
    router = decoder.weights.get(f"blk.{number}.ffn_gate_inp.weight")
    has_eight = router is not None and router.shape[0] == 8
    if part in ("attn_v", "attn_k") and has_eight:
        return "q8_0"
    if part in _VALUES:
        own = by_layer | dict.fromkeys(("IQ4_NL", "IQ4_XS"), "q5_k" if is_shared else None)
        own |= {"Q2_K": "q4_k" if is_shared else "q3_k", "Q3_K_M": "q5_k" if layer < 2 else "q4_k", "Q3_K_L": "q5_k"}
        dtype = (own | {"Q4_K_S": "q5_k" if layer < 4 else None}).get(recipe)
        is_70b = count == 80 and decoder.architecture in ("llama", "qwen2") and heads > kv_heads
        return "q5_k" if is_70b and (dtype or RECIPES[recipe]) in ("q3_k", "q4_k") else dtype
    if part.startswith("ffn_down"):
        own = by_layer | dict.fromkeys(("Q4_K_S", "IQ4_NL", "IQ4_XS"), "q5_k" if layer < count // 8 else None)
        return (own | {"Q2_K": "q3_k", "Q3_K_M": "q5_k" if layer < count // 16 else "q4_k", "Q3_K_L": "q5_k"}).get(
            recipe
        )
    if part == "attn_output" and has_eight:
        return "q5_k" if recipe.startswith(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K", "IQ4")) else None
    return {"Q2_K": "q3_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}.get(recipe) if part == "attn_output" else None


def _in_three_bits(recipe: str, part: str, layer: int, count: int, is_shared: bool) -> str | None:
    is_early, is_late = layer < count // 8, layer >= 7 * count // 8
    if part == "attn_v" and is_shared:
        return "q4_k"
    if recipe == "IQ3_M":
        is_raised = part in ("attn_v", "attn_qkv", "attn_output") or (part.startswith("ffn_down") and is_early)
        return "q4_k" if is_raised else None
    is_lowered = part in ("attn_q", "attn_k") or (part.startswith(("ffn_gate", "ffn_up")) and not (is_early or is_late))
    return "iq3_xxs" if is_lowered and recipe == "IQ3_XS" else None
