"""The sizes of each layer, from a config's keys."""

from typing import NamedTuple

from edgemeter.formats.language.architectures import VISION, architecture_named
from edgemeter.formats.language.config_keys import Config, LayerConfig, VisionConfig
from edgemeter.formats.language.decoder import MAX_LAYERS, ByLayer, Vision, Weights, every_but_last
from edgemeter.formats.language.sizes import Recurrent, Sizes
from edgemeter.records.errors import EdgemeterError, brief

_USUAL_SIDE, _LARGEST_SIDE = 448, 1024  # in pixels. A tower that states none, or more, takes images of any size


class _Kind(NamedTuple):
    attends: bool = False
    recurs: bool = False


_KINDS = {
    **dict.fromkeys(("full_attention", "sliding_attention", "attention", "*"), _Kind(attends=True)),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), _Kind(recurs=True)),
    "hybrid": _Kind(attends=True, recurs=True),
    **dict.fromkeys(("mlp", "-"), _Kind()),
}


def sizes_of(name: str, architecture: str, config: Config, *, tied: bool) -> Sizes:
    experts = config.num_experts or config.num_local_experts or 0
    if experts and (config.decoder_sparse_step != 1 or config.mlp_only_layers or not config.num_experts_per_tok):
        raise EdgemeterError(name, "only some of its layers have experts, or it names no count", "Give its GGUF file")
    kinds, windowed = _kinds(name, architecture, config), _windowed(architecture, config)
    layers = [_layer_config(config, layer, windowed) for layer in range(len(kinds))]
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or max(config.hidden_size // config.num_attention_heads, 1)
    widths = _widths(name, architecture, config, kinds)
    has_dense_beside = architecture_named(architecture).has_post_norms
    layer_input = config.vocab_size_per_layer_input, config.hidden_size_per_layer_input or 0
    return Sizes(
        architecture,
        len(kinds),
        config.hidden_size,
        _by_layer([_of_experts(config, layer, width) if experts else width for layer, width in enumerate(widths)]),
        config.num_attention_heads,
        _by_layer([(own.num_key_value_heads or kv_heads) * x.attends for own, x in zip(layers, kinds, strict=True)]),
        _by_layer([own.head_dim or head_size for own in layers]),
        config.vocab_size,
        tied,
        experts,
        (experts and config.num_experts_per_tok) or 0,
        experts and (widths[0] if has_dense_beside else config.shared_expert_intermediate_size),
        config.sliding_window or 0,
        "attn_q attn_k attn_v attn_output " * config.attention_bias + "ffn" * config.mlp_bias,
        windowed,
        _recurrent(config, kinds),
        config.num_dense_layers,
        min(config.num_kv_shared_layers, len(kinds) - 1),
        layer_input if all(layer_input) else (),
        config.attention_k_eq_v and bool(windowed),
    )


def _by_layer(sizes: list[int]) -> ByLayer:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def _kinds(name: str, architecture: str, config: Config) -> list[_Kind]:
    count = config.num_hidden_layers
    if not architecture_named(architecture).recurrence:
        return [_Kind(attends=True)] * count
    if listed := config.layer_types or config.hybrid_override_pattern:
        if unknown := next((each for each in listed if each not in _KINDS), None):
            cause = f"edgemeter does not know its layers of the type {brief(unknown, 40)}"
            raise EdgemeterError(name, cause, "Time its GGUF file with `edgemeter measure MODEL`")
        kinds = [_KINDS[each] for each in listed[:MAX_LAYERS]]
        return kinds * count if len(kinds) == 1 else kinds
    if period := config.full_attention_interval:
        return [_Kind(not recurs, recurs) for recurs in every_but_last(period, count)]
    attending = range(count) if config.full_attn_idxs is None else config.full_attn_idxs
    return [_Kind(layer in attending, layer not in attending) for layer in range(count)]


def _windowed(architecture: str, config: Config) -> tuple[bool, ...]:
    usual = architecture_named(architecture).window_period
    if usual == 1:  # llama.cpp gives it a whole cache in every layer
        return ()
    if config.layer_types and len(config.layer_types) == config.num_hidden_layers:
        return tuple(kind == "sliding_attention" for kind in config.layer_types)
    return every_but_last(config.sliding_window_pattern or usual, config.num_hidden_layers)


def _layer_config(config: Config, layer: int, windowed: tuple[bool, ...]) -> LayerConfig:
    if config.per_layer_config is not None:
        listed = {number.lstrip("0"): each for number, each in config.per_layer_config.items()}
        return listed.get(str(layer).lstrip("0"), LayerConfig())
    if not windowed or windowed[layer]:
        return LayerConfig()
    return LayerConfig(config.global_head_dim, config.num_global_key_value_heads if config.attention_k_eq_v else None)


def _widths(name: str, architecture: str, config: Config, kinds: list[_Kind]) -> list[int]:
    """Of each layer's feed-forward block, where it is no mixture."""
    stated, row = config.intermediate_size, architecture_named(architecture)
    if architecture == "granitehybrid" and not config.num_local_experts:
        stated = config.shared_expert_intermediate_size
    widths = stated if isinstance(stated, list) else [stated] * len(kinds)
    if len(widths) != len(kinds):
        raise EdgemeterError(name, "its intermediate_size has not one size for each layer", "Download it again")
    if config.block_auto_adjust_ff_dim:
        step, factor = config.block_multiple_of, config.block_ffn_dim_multiplier
        widths = [
            2 * each // 3 if factor is None else -(-int(2 * each // 3 * factor) // step) * step for each in widths
        ]
    if row.recurrence and not row.ffn_norm:  # each layer is one block
        return [0 if any(kind) else width for width, kind in zip(widths, kinds, strict=True)]
    own_caches = len(kinds) - config.num_kv_shared_layers * config.use_double_wide_mlp
    return [width * (1 + (layer >= own_caches)) for layer, width in enumerate(widths)]


def _of_experts(config: Config, layer: int, width: int) -> int:
    return width if layer < config.num_dense_layers else config.moe_intermediate_size or width


def _recurrent(config: Config, kinds: list[_Kind]) -> Recurrent | None:
    if not any(layers := tuple(kind.recurs for kind in kinds)):
        return None
    head_size = config.state_head_dim if isinstance(config.state_head_dim, int) else 0
    channels = config.state_channels or config.state_heads * head_size or config.expand * config.hidden_size
    sizes = config.conv_kernel, channels, config.state_size, config.state_heads, config.n_groups
    return Recurrent(layers, *sizes, config.mamba_rms_norm)


def vision_of(config: VisionConfig, text_width: int) -> Vision:
    """A vision transformer, in float16 as llama.cpp's converter leaves it."""
    is_fixed = config.image_size and config.image_size <= _LARGEST_SIDE
    if config.image_tokens and not is_fixed:
        patches = config.image_tokens * config.merged_side**2
    else:
        side = config.image_size if config.image_size and is_fixed else _USUAL_SIDE
        patches = max(side // config.patch_size, 1) ** 2
    width, heads = config.hidden_size, config.num_attention_heads
    ffn = config.intermediate_size or round(width * config.mlp_ratio) or 1
    pixels = 3 * config.patch_size**2
    sizes = Sizes(VISION, config.num_hidden_layers, width, ffn, heads, heads, max(width // heads, 1), pixels, True)
    tower = sizes.decoder("F16")
    weights = {**tower.weights, "projector.weight": Weights((text_width, width), "f16")}
    tokens = config.image_tokens or max(patches // config.merged_side**2, 1)
    return Vision(tower._replace(weights=weights, embeds=True), patches, tokens)
