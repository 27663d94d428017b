"""The keys of a `config.json` that give a decoder's sizes. Each stands under one name, whatever a model calls it."""

from typing import Annotated, Any

import msgspec

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class LayerConfig(msgspec.Struct):
    head_dim: _Size | None = None
    num_key_value_heads: _Size | None = None


class Config(msgspec.Struct):
    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1)]
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _Size | list[_Size]
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _SizeOrZero | None = None
    layer_types: list[str] | None = None
    sliding_window_pattern: _Size | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=0)] | None = None
    rope_scaling: dict[str, Any] | None = None
    use_bidirectional_attention: bool | str | None = None
    # Of a mixture.
    num_experts: _SizeOrZero | None = None
    num_local_experts: _SizeOrZero | None = None
    num_experts_per_tok: _SizeOrZero | None = None
    moe_intermediate_size: _Size | None = None
    shared_expert_intermediate_size: _SizeOrZero = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    num_dense_layers: _SizeOrZero = 0
    # Of recurrent layers.
    full_attention_interval: _Size | None = None
    full_attn_idxs: list[int] | None = None
    hybrid_override_pattern: str | None = None
    conv_kernel: _Size = 4
    state_size: _Size = 128
    state_heads: _Size = 1
    state_head_dim: _Size | str | None = None
    state_channels: _Size | None = None
    n_groups: _Size = 1
    expand: _Size = 2
    mamba_rms_norm: bool = True
    # LFM2's feed-forward block is narrower than it states.
    block_auto_adjust_ff_dim: bool = False
    block_ffn_dim_multiplier: Annotated[float, msgspec.Meta(gt=0, le=64)] | None = 1.0
    block_multiple_of: _Size = 256
    # Of Gemma 3n and 4.
    hidden_size_per_layer_input: _SizeOrZero | None = 0
    vocab_size_per_layer_input: _Size = 262144
    num_kv_shared_layers: _SizeOrZero = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False
    global_head_dim: _Size | None = None
    num_global_key_value_heads: _Size | None = None
    per_layer_config: dict[str, LayerConfig] | None = None


class VisionConfig(msgspec.Struct):
    """With the keys of the outer config that bear on an image."""

    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=256)]
    num_attention_heads: _Size
    patch_size: _Size
    intermediate_size: _Size | None = None
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0, le=64)] = 4
    image_size: _Size | None = None
    image_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 14)] | None = None
    merged_side: Annotated[int, msgspec.Meta(ge=1, le=16)] = 1  # so many patches each way become one token


# Other names for the keys above.
_OTHER_NAMES = {
    "intermediate_size": "block_ff_dim",
    "tie_word_embeddings": "tie_embedding",
    "num_experts_per_tok": "top_k_experts experts_per_token",
    "moe_intermediate_size": "expert_intermediate_size",
    "shared_expert_intermediate_size": "shared_intermediate_size",
    "layer_types": "layers_block_type",
    "conv_kernel": "conv_L_cache linear_conv_kernel_dim mamba_d_conv",
    "state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "state_heads": "linear_num_value_heads mamba_n_heads mamba_num_heads num_heads",
    "state_head_dim": "linear_value_head_dim mamba_d_head mamba_head_dim",
    "state_channels": "mamba_d_ssm",
    "n_groups": "linear_num_key_heads mamba_n_groups",
    "expand": "mamba_expand",
}
_OTHER_VISION_NAMES = {
    "hidden_size": "embed_dim",
    "num_hidden_layers": "depth",
    "num_attention_heads": "num_heads",
    "image_tokens": "mm_tokens_per_image image_seq_length vision_soft_tokens_per_image",
    "merged_side": "spatial_merge_size scale_factor downsample_factor pooling_kernel_size",
}


def text_config(stated: dict[str, Any], defaults: dict[str, Any]) -> Config:
    return msgspec.convert(defaults | _renamed(stated, _OTHER_NAMES), Config)


def vision_config(stated: dict[str, Any]) -> VisionConfig:
    return msgspec.convert(_renamed(stated, _OTHER_VISION_NAMES), VisionConfig)


def _renamed(stated: dict[str, Any], other_names: dict[str, str]) -> dict[str, Any]:
    others = ((key, other) for key, names in other_names.items() for other in names.split())
    return stated | {key: stated[other] for key, other in others if stated.get(other) is not None}
