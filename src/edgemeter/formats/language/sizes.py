"""A decoder's weights from its sizes, as llama.cpp's converter names them."""

from collections.abc import Iterator
from typing import NamedTuple

from edgemeter.formats.language.architectures import architecture_named
from edgemeter.formats.language.decoder import ByLayer, Decoder, Weights, of_layer
from edgemeter.formats.language.recipes import quantized
from edgemeter.graph.model import Shape

Parts = dict[str, Shape]  # by their names in a layer. One with no ending of its own is `.weight`

_BARE = ("ssm_a", "ssm_d")
_LOW_RANK = 64  # of Gemma 3n's residual branch, which llama.cpp takes as fixed


class Recurrent(NamedTuple):
    """The layers that have the architecture's recurrence."""

    layers: tuple[bool, ...]
    taps: int  # of its convolution
    channels: int = 0
    state_size: int = 0  # of each channel
    heads: int = 0
    groups: int = 0  # of heads that share their keys
    has_norm: bool = True


class Sizes(NamedTuple):
    """A layer with no KV heads has no attention, and one with no `ffn` has no feed-forward block."""

    architecture: str
    layers: int
    hidden: int
    ffn: ByLayer  # of one expert, in a mixture
    heads: int
    kv_heads: ByLayer
    head_size: ByLayer
    vocabulary: int
    tied: bool = False  # the output layer shares the embedding
    experts: int = 0
    active_experts: int = 0
    shared_ffn: int = 0  # of an expert that every token goes to
    window: int = 0
    biased: str = ""  # the starts of the names of the matrices that have a bias, beyond the architecture's own
    windowed: tuple[bool, ...] = ()
    recurrent: Recurrent | None = None
    dense_layers: int = 0  # the first so many have no experts
    shared_caches: int = 0
    layer_input: Shape = ()  # the rows and the width of an embedding for each layer
    keys_are_values: bool = False  # in the layers with no window

    def decoder(self, recipe: str) -> Decoder:
        found = Decoder(
            self.architecture,
            self.layers,
            self.heads,
            self.kv_heads,
            {name: Weights(shape, "float32") for name, shape in _shapes(self)},
            self.active_experts,
            self.window,
            self.windowed,
            state_size=self.recurrent.state_size if self.recurrent else 0,
            shared_caches=self.shared_caches,
        )
        return quantized(found, recipe)


def _shapes(sizes: Sizes) -> Iterator[tuple[str, Shape]]:
    architecture = architecture_named(sizes.architecture)
    biased = (*sizes.biased.split(), *architecture.biased)
    has_norm_biases = "attn" in architecture.biased
    every = {"": _ends(sizes)} | {f"blk.{layer}.": _layer(sizes, layer) for layer in range(sizes.layers)}
    for prefix, parts in every.items():
        for part, shape in parts.items():
            is_whole = part in (*_BARE, architecture.ffn_norm) or part.endswith((".bias", ".scale"))
            yield prefix + part + ("" if is_whole else ".weight"), shape
            if part.startswith(biased) and not is_whole and (len(shape) > 1 or has_norm_biases):
                yield f"{prefix}{part.removesuffix('.weight')}.bias", shape[:-1] or shape


def _ends(sizes: Sizes) -> Parts:
    architecture, hidden = architecture_named(sizes.architecture), sizes.hidden
    parts: Parts = {"token_embd": (sizes.vocabulary, hidden), architecture.output_norm: (hidden,)}
    if not sizes.tied:
        parts["output"] = sizes.vocabulary, hidden
    if sizes.layer_input:
        rows, width = sizes.layer_input
        parts["per_layer_token_embd"] = rows, sizes.layers * width
        parts |= {"per_layer_model_proj": (sizes.layers * width, hidden), "per_layer_proj_norm": (width,)}
    if architecture.streams > 1:
        parts |= dict.fromkeys(("altup_proj", "altup_unembd_proj"), (architecture.streams - 1, hidden, hidden))
    return parts


def _layer(sizes: Sizes, layer: int) -> Parts:
    architecture, hidden = architecture_named(sizes.architecture), sizes.hidden
    parts: Parts = {"attn_norm": (hidden,)}
    if of_layer(sizes.kv_heads, layer):
        parts |= _attention(sizes, layer)
    if architecture.recurrence and sizes.recurrent and sizes.recurrent.layers[layer]:
        parts |= _RECURRENCES[architecture.recurrence](hidden, sizes.recurrent)
    if architecture.has_post_norms:
        parts |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (hidden,))
    if of_layer(sizes.ffn, layer):
        if norm := architecture.ffn_norm:
            parts[norm.removesuffix(".weight")] = (hidden,)
        parts |= _feed_forward(sizes, layer)
    if sizes.layer_input:
        _, width = sizes.layer_input
        parts |= {"inp_gate": (width, hidden), "proj": (hidden, width), "post_norm": (hidden,)}
    if (streams := architecture.streams) > 1:
        parts |= {"altup_correct_coef": (streams, streams), "altup_predict_coef": (streams**2, streams)}
        parts |= {"altup_router": (streams, hidden), "laurel_l": (_LOW_RANK, hidden), "laurel_r": (hidden, _LOW_RANK)}
        parts |= dict.fromkeys(("altup_correct_scale", "altup_router_norm", "laurel_post_norm"), (hidden,))
    return parts


def _attention(sizes: Sizes, layer: int) -> Parts:
    architecture, hidden = architecture_named(sizes.architecture), sizes.hidden
    head_size = of_layer(sizes.head_size, layer)
    queries, keys = sizes.heads * head_size, of_layer(sizes.kv_heads, layer) * head_size
    parts: Parts = {"attn_output": (hidden, queries)}
    if architecture.has_fused_matrices:
        return parts | {"attn_qkv": (queries + 2 * keys, hidden)}
    parts["attn_q"] = queries * (1 + architecture.has_gated_queries), hidden
    if makes_keys := layer < sizes.layers - sizes.shared_caches:
        parts["attn_k"] = keys, hidden
        if not sizes.keys_are_values or sizes.windowed[layer]:
            parts["attn_v"] = keys, hidden
    if architecture.has_head_norms:
        parts |= dict.fromkeys(("attn_q_norm", "attn_k_norm")[: 1 + makes_keys], (head_size,))
    return parts | ({"attn_sinks": (sizes.heads,)} if architecture.has_sinks else {})


def _feed_forward(sizes: Sizes, layer: int) -> Parts:
    architecture, hidden, ffn = architecture_named(sizes.architecture), sizes.hidden, of_layer(sizes.ffn, layer)
    if architecture.has_fused_matrices or not architecture.has_gated_ffn:
        return {"ffn_up": (ffn * (1 + architecture.has_gated_ffn), hidden), "ffn_down": (hidden, ffn)}

    def gated(suffix: str, width: int, *stack: int) -> Parts:
        up = (*stack, width, hidden)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": (*stack, hidden, width)}

    if not sizes.experts or layer < sizes.dense_layers:
        return gated("", ffn)
    parts = gated("_exps", ffn, sizes.experts)
    if sizes.shared_ffn and architecture.has_post_norms:  # Gemma 4's is a whole block, with norms for each side
        parts |= gated("", sizes.shared_ffn) | {"ffn_down_exps.scale": (sizes.experts,)}
        parts |= dict.fromkeys(
            ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"), (hidden,)
        )
    elif sizes.shared_ffn:
        parts |= gated("_shexp", sizes.shared_ffn)
        parts |= {"ffn_gate_inp_shexp": (hidden,)} if architecture.has_shared_gate else {}
    parts["ffn_gate_inp"] = sizes.experts, hidden
    return parts | ({"exp_probs_b.bias": (sizes.experts,)} if architecture.recurrence == "convolution" else {})


def _convolution(hidden: int, own: Recurrent) -> Parts:
    projections: Parts = {"shortconv.in_proj": (3 * hidden, hidden), "shortconv.out_proj": (hidden, hidden)}
    return projections | {"shortconv.conv": (hidden, own.taps)}


def _mamba(hidden: int, own: Recurrent) -> Parts:
    convolved = own.channels + 2 * own.groups * own.state_size
    parts: Parts = {"ssm_in": (convolved + own.channels + own.heads, hidden), "ssm_out": (hidden, own.channels)}
    parts |= {"ssm_conv1d": (convolved, own.taps), "ssm_conv1d.bias": (convolved,), "ssm_dt.bias": (own.heads,)}
    parts |= dict.fromkeys(_BARE, (own.heads, 1))
    return parts | ({"ssm_norm": (own.groups, own.channels // own.groups)} if own.has_norm else {})


def _delta_rule(hidden: int, own: Recurrent) -> Parts:
    convolved = own.channels + 2 * own.groups * own.state_size
    parts: Parts = {"attn_qkv": (convolved, hidden), "attn_gate": (own.channels, hidden)}
    parts |= {"ssm_conv1d": (convolved, own.taps), "ssm_out": (hidden, own.channels)}
    parts |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (own.heads, hidden))
    return parts | dict.fromkeys(("ssm_a", "ssm_dt.bias"), (own.heads,)) | {"ssm_norm": (own.channels // own.heads,)}


_RECURRENCES = {"convolution": _convolution, "mamba": _mamba, "delta": _delta_rule}
