"""A decoder's weights from its sizes, as llama.cpp's converter names them and its quantizer types them."""

from collections.abc import Iterator
from typing import NamedTuple

from edgemeter.formats.language.decoder import Decoder, Weights
from edgemeter.graph.dtypes import DTYPES
from edgemeter.graph.model import Shape
from edgemeter.records.errors import UsageError

# The names that `--weights` takes, each with the type of most of its matrices.
RECIPES = {name.upper(): name for name in "f16 bf16 q8_0 q6_k q5_1 q5_0 q4_1 q4_0 q2_k iq4_nl iq4_xs".split()} | {  # noqa: SIM905
    "F32": "float32",
    **dict.fromkeys(("IQ3_XS", "IQ3_S", "IQ3_M"), "iq3_s"),
    **{f"Q{bits}_K_{size}": f"q{bits}_k" for bits, sizes in ((3, "SML"), (4, "SM"), (5, "SM")) for size in sizes},
    # Other runtimes', which give every matrix one type.
    "W8A8": "q8_0",
    "W4A16": "q4_0",
    "4BIT": "q4_0",
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}
_PLAIN = ("F32", "F16", "BF16", "Q8_0", "W8A8", "W4A16", "4BIT")
# For rows that are no whole number of a type's blocks.
_SMALLER_BLOCKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_SMALLER_BLOCKS |= {"iq3_s": "iq4_nl", "iq3_xxs": "iq4_nl"}


class Sizes(NamedTuple):
    architecture: str
    layers: int
    hidden: int
    ffn: int  # of one expert, in a mixture
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False  # the output layer shares the embedding
    experts: int = 0
    active_experts: int = 0
    shared_ffn: int = 0  # of an expert that every token goes to
    window: int = 0
    biased: str = ""  # the starts of the names of the matrices that have a bias, beyond the architecture's own

    def decoder(self, recipe: str) -> Decoder:
        weights = {name: Weights(shape, "float32") for name, shape in _shapes(self)}
        found = Decoder(
            self.architecture, self.layers, self.heads, self.kv_heads, weights, self.active_experts, self.window
        )
        return quantized(found, recipe)


def _shapes(sizes: Sizes) -> Iterator[tuple[str, Shape]]:
    kind, hidden, vocabulary = sizes.architecture, sizes.hidden, sizes.vocabulary
    biased = sizes.biased.split()
    biased += {"qwen2": ["attn_q", "attn_k", "attn_v"], "phi2": ["attn", "ffn", "output"]}.get(
        kind.removesuffix("moe"), []
    )
    parts = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    parts |= {} if sizes.tied else {"output": (vocabulary, hidden)}
    layer = _layer(sizes)
    for prefix, own in (("", parts), *((f"blk.{index}.", layer) for index in range(sizes.layers))):
        for part, shape in own.items():
            yield f"{prefix}{part}.weight", shape
            if part.startswith(tuple(biased)) and (len(shape) > 1 or kind == "phi2"):
                yield f"{prefix}{part}.bias", shape[:1]


def _layer(sizes: Sizes) -> dict[str, Shape]:
    kind, hidden, ffn = sizes.architecture, sizes.hidden, sizes.ffn
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    parts: dict[str, Shape] = {"attn_norm": (hidden,), "attn_output": (hidden, queries)}
    if kind == "phi3":
        parts["attn_qkv"] = queries + 2 * keys, hidden
    else:
        parts |= {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    if kind.startswith(("qwen3", "gemma3")):
        parts |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (sizes.head_size,))
    if kind in ("gemma2", "gemma3"):
        parts |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (hidden,))
    if kind != "phi2":
        parts["ffn_norm"] = (hidden,)
    if kind in ("phi2", "phi3"):
        return parts | {"ffn_up": (ffn * (2 if kind == "phi3" else 1), hidden), "ffn_down": (hidden, ffn)}

    def gated(suffix: str, width: int, *stack: int) -> dict[str, Shape]:
        up = (*stack, width, hidden)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": (*stack, hidden, width)}

    if not sizes.experts:
        return parts | gated("", ffn)
    shared = gated("_shexp", sizes.shared_ffn) | {"ffn_gate_inp_shexp": (hidden,)} if sizes.shared_ffn else {}
    return parts | gated("_exps", ffn, sizes.experts) | shared | {"ffn_gate_inp": (sizes.experts, hidden)}


def recipe_named(name: str) -> str:
    if (found := _ALIASES.get(name.upper(), name.upper())) not in RECIPES:
        raise UsageError("--weights", f"{name!r} is not a type of weights", f"Use one of {', '.join(RECIPES)}")
    return found


def quantized(decoder: Decoder, recipe: str) -> Decoder:
    """With the types that `llama-quantize` gives when it has no importance matrix."""

    def typed(name: str, shape: Shape) -> Weights:
        if len(shape) < 2 or "ffn_gate_inp" in name or name.endswith("bias"):
            return Weights(shape, "float32")
        dtype = RECIPES[recipe] if recipe in _PLAIN else _mixed(decoder, recipe, name) or RECIPES[recipe]
        choices = dtype, _SMALLER_BLOCKS.get(dtype, "f16"), "f16"
        return Weights(shape, next(each for each in choices if shape[-1] % DTYPES[each].block_elements == 0))

    weights = {name: typed(name, each.shape) for name, each in decoder.weights.items()}
    return decoder._replace(weights=weights, unknown_quantization=None)


def _mixed(decoder: Decoder, recipe: str, name: str) -> str | None:
    """The matrices that matter most get more bits."""
    if name == ("output.weight" if "output.weight" in decoder.weights else "token_embd.weight"):
        return "q6_k"
    if not name.startswith("blk."):
        return None
    _, number, part, _ = name.split(".")
    layer, count = int(number), decoder.layers
    if recipe.startswith("IQ3"):
        return _in_three_bits(recipe, part, layer, decoder)
    is_favoured = layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2
    by_layer = dict.fromkeys(("Q4_K_M", "Q5_K_M"), "q6_k" if is_favoured else None)
    router = decoder.weights.get(f"blk.{number}.ffn_gate_inp.weight")
    has_eight = router is not None and router.shape[0] == 8
    if part in ("attn_v", "attn_k") and has_eight:
        return "q8_0"
    if part in ("attn_v", "attn_qkv"):
        is_shared = decoder.heads >= 4 * decoder.kv_heads
        own = by_layer | dict.fromkeys(("IQ4_NL", "IQ4_XS"), "q5_k" if is_shared else None)
        own |= {"Q2_K": "q4_k" if is_shared else "q3_k", "Q3_K_M": "q5_k" if layer < 2 else "q4_k", "Q3_K_L": "q5_k"}
        dtype = (own | {"Q4_K_S": "q5_k" if layer < 4 else None}).get(recipe)
        is_70b = count == 80 and decoder.architecture in ("llama", "qwen2") and decoder.heads > decoder.kv_heads
        return "q5_k" if is_70b and (dtype or RECIPES[recipe]) in ("q3_k", "q4_k") else dtype
    if part.startswith("ffn_down"):
        own = by_layer | dict.fromkeys(("Q4_K_S", "IQ4_NL", "IQ4_XS"), "q5_k" if layer < count // 8 else None)
        return (own | {"Q2_K": "q3_k", "Q3_K_M": "q5_k" if layer < count // 16 else "q4_k", "Q3_K_L": "q5_k"}).get(
            recipe
        )
    if part == "attn_output" and has_eight:
        return "q5_k" if recipe.startswith(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K", "IQ4")) else None
    return {"Q2_K": "q3_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}.get(recipe) if part == "attn_output" else None


def _in_three_bits(recipe: str, part: str, layer: int, decoder: Decoder) -> str | None:
    is_early, is_late = layer < decoder.layers // 8, layer >= 7 * decoder.layers // 8
    if part == "attn_v" and decoder.heads >= 4 * decoder.kv_heads:
        return "q4_k"
    if recipe == "IQ3_M":
        is_raised = part in ("attn_v", "attn_qkv", "attn_output") or (part.startswith("ffn_down") and is_early)
        return "q4_k" if is_raised else None
    is_lowered = part in ("attn_q", "attn_k") or (part.startswith(("ffn_gate", "ffn_up")) and not (is_early or is_late))
    return "iq3_xxs" if is_lowered and recipe == "IQ3_XS" else None
