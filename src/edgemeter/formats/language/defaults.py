"""The architectures that a config may name, and the sizes that transformers takes for keys that are left out."""

from typing import Any, NamedTuple


class ModelType(NamedTuple):
    architecture: str  # as GGUF names it
    defaults: dict[str, Any]


def _type(architecture: str, sizes: tuple[int | None, ...], **more: Any) -> ModelType:
    keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size"
    return ModelType(architecture, dict(zip((*keys, "vocab_size"), sizes, strict=True)) | more)


def _experts(count: int, active: int, width: int | None = None, shared: int = 0) -> dict[str, Any]:
    sizes = {"moe_intermediate_size": width, "shared_expert_intermediate_size": shared}
    return sizes | {"num_local_experts": count, "num_experts_per_tok": active}


def _state(size: int, heads: int, groups: int, head_size: int | None = None) -> dict[str, Any]:
    return {"state_size": size, "state_heads": heads, "n_groups": groups, "state_head_dim": head_size}


_TIED = {"tie_word_embeddings": True}
_DELTA = _state(128, 32, 16, 128) | {"head_dim": 256, "full_attention_interval": 4}
_LFM2 = _TIED | {"conv_kernel": 3}
_LAYER_INPUTS = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_GRANITE = 4096, 32, 32, None, 11008, 32000
_QWEN2_VL = _type("qwen2vl", (8192, 80, 64, 8, 29568, 152064))
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}

# By `model_type`.
MODEL_TYPES = {
    "llama": _type("llama", (4096, 32, 32, None, 11008, 32000)),
    "mistral": _type("llama", (4096, 32, 32, 8, 14336, 32000)),
    "mixtral": _type("llama", (4096, 32, 32, 8, 14336, 32000), **_experts(8, 2)),
    "qwen2": _type("qwen2", (4096, 32, 32, 32, 22016, 151936)),
    "qwen3": _type("qwen3", (4096, 32, 32, 32, 22016, 151936), head_dim=128),
    "qwen2_moe": _type("qwen2moe", (2048, 24, 16, 16, 5632, 151936), **_experts(60, 4, 1408, 5632)),
    "qwen3_moe": _type("qwen3moe", (2048, 24, 32, 4, 6144, 151936), **_experts(128, 8, 768)),
    "phi": _type("phi2", (2048, 24, 32, None, 8192, 51200)),
    "phi3": _type("phi3", (3072, 32, 32, None, 8192, 32064)),
    "gemma": _type("gemma", (3072, 28, 16, 16, 24576, 256000), **_GEMMA),
    "gemma2": _type("gemma2", (2304, 26, 8, 4, 9216, 256000), sliding_window=4096, **_GEMMA),
    "gemma3_text": _type("gemma3", (2304, 26, 8, 4, 9216, 262208), sliding_window=4096, **_GEMMA),
    "gemma3n_text": _type(
        "gemma3n", (2048, 35, 8, 2, 16384, 262400), num_kv_shared_layers=15, **_LAYER_INPUTS, **_GEMMA
    ),
    "gemma4_text": _type("gemma4", (2304, 30, 8, 4, 9216, 262144), global_head_dim=512, **_LAYER_INPUTS, **_GEMMA),
    "ministral3": _type("mistral3", (4096, 34, 32, 8, 14336, 131072), head_dim=128),
    "smollm3": _type("smollm3", (2048, 36, 16, 4, 11008, 128256), **_TIED),
    "ernie4_5": _type("ernie4_5", (1024, 18, 16, 2, 3072, 103424), head_dim=128, **_TIED),
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _QWEN2_VL),
    "qwen3_vl_text": _type("qwen3vl", (4096, 32, 32, 32, 22016, 151936), head_dim=128),
    "qwen3_5_text": _type("qwen35", (4096, 32, 16, 4, 12288, 248320), **_DELTA),
    "qwen3_5_moe_text": _type("qwen35moe", (2048, 40, 16, 2, 512, 248320), **_DELTA, **_experts(256, 8, 512, 512)),
    "qwen3_next": _type("qwen35moe", (2048, 48, 16, 2, 5632, 151936), **_DELTA, **_experts(512, 10, 512, 512)),
    "lfm2": _type("lfm2", (2560, 32, 32, 8, 12288, 65536), block_auto_adjust_ff_dim=True, **_LFM2),
    "lfm2_moe": _type("lfm2moe", (2048, 32, 32, 8, 7168, 65536), num_dense_layers=2, **_LFM2, **_experts(32, 4, 1792)),
    "granite": _type("granite", _GRANITE),
    "granitemoe": _type("granitemoe", _GRANITE, **_experts(8, 2)),
    "granitemoehybrid": _type(
        "granitehybrid", _GRANITE, full_attn_idxs=[], **_state(256, 128, 1), **_experts(8, 2, None, 1024)
    ),
    "gpt_oss": _type("gpt-oss", (2880, 36, 64, 8, 2880, 201088), head_dim=64, sliding_window=128, **_experts(128, 4)),
    "mamba2": _type("mamba2", (4096, 64, 1, None, 1, 32768), full_attn_idxs=[], **_state(128, 128, 8)),
    "falcon_h1": _type(
        "falcon-h1",
        (4096, 32, 32, 8, 14336, 128000),
        layer_types=["hybrid"],
        state_channels=1024,
        mamba_rms_norm=False,
        **_state(256, 128, 1),
    ),
    "nemotron_h": _type("nemotron_h", (4096, 52, 32, 8, 21504, 131072), head_dim=128, **_state(128, 128, 8, 64)),
}
