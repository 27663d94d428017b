"""The architectures that a config may name, and the sizes that transformers takes for keys that are left out."""

from typing import Any, NamedTuple


class ModelType(NamedTuple):
    architecture: str  # as GGUF names it
    defaults: dict[str, Any]


def _type(architecture: str, sizes: tuple[int | None, ...], **more: Any) -> ModelType:
    keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size"
    return ModelType(architecture, dict(zip((*keys, "vocab_size"), sizes, strict=True)) | more)


_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}

# By `model_type`.
MODEL_TYPES = {
    "llama": _type("llama", (4096, 32, 32, None, 11008, 32000)),
    "mistral": _type("llama", (4096, 32, 32, 8, 14336, 32000)),
    "mixtral": _type("llama", (4096, 32, 32, 8, 14336, 32000), num_local_experts=8, num_experts_per_tok=2),
    "qwen2": _type("qwen2", (4096, 32, 32, 32, 22016, 151936)),
    "qwen3": _type("qwen3", (4096, 32, 32, 32, 22016, 151936), head_dim=128),
    "qwen2_moe": _type(
        "qwen2moe",
        (2048, 24, 16, 16, 5632, 151936),
        num_local_experts=60,
        num_experts_per_tok=4,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
    ),
    "qwen3_moe": _type(
        "qwen3moe",
        (2048, 24, 32, 4, 6144, 151936),
        num_local_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "phi": _type("phi2", (2048, 24, 32, None, 8192, 51200)),
    "phi3": _type("phi3", (3072, 32, 32, None, 8192, 32064)),
    "gemma": _type("gemma", (3072, 28, 16, 16, 24576, 256000), **_GEMMA),
    "gemma2": _type("gemma2", (2304, 26, 8, 4, 9216, 256000), sliding_window=4096, **_GEMMA),
    "gemma3_text": _type("gemma3", (2304, 26, 8, 4, 9216, 262208), sliding_window=4096, **_GEMMA),
}
