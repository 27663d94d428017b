"""`hf:FOLDER`: a Hugging Face model, from its `config.json` alone."""

from typing import Annotated, Any

import msgspec

from edgemeter.formats.language.decoder import MAX_LAYERS, Decoder
from edgemeter.formats.language.sizes import Sizes
from edgemeter.records.errors import EdgemeterError, brief, some

_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA_3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208, "sliding_window": 4096}
# By `model_type`: GGUF's name for the architecture, and the values that transformers takes for keys that are left out.
_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name.replace("_", ""), {}) for name in ("llama", "qwen2", "qwen2_moe", "qwen3_moe", "phi3")},
    "qwen3": ("qwen3", {"head_dim": 128}),
    "mistral": ("llama", {"num_key_value_heads": 8}),
    "mixtral": ("llama", {"num_key_value_heads": 8}),
    "phi": ("phi2", {}),
    "gemma": ("gemma", _GEMMA),
    "gemma2": ("gemma2", _GEMMA | {"sliding_window": 4096}),
    "gemma3_text": ("gemma3", _GEMMA_3),
}
_RECIPES = {"float32": "F32", "bfloat16": "BF16"}

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class _Config(msgspec.Struct):
    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _SizeOrZero | None = None
    num_experts: _Size | None = None
    num_local_experts: _Size | None = None
    num_experts_per_tok: _Size | None = None
    moe_intermediate_size: _Size | None = None
    shared_expert_intermediate_size: _SizeOrZero = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None


def is_language_model(whole: dict[str, Any]) -> bool:
    """One that generates text, even of an architecture that is unknown here. Not one with a head for another task."""
    text, classes = whole.get("text_config") or whole, str(whole.get("architectures"))
    is_known = isinstance(text, dict) and str(text.get("model_type")) in _TYPES
    return "ForCausalLM" in classes or (is_known and "Classification" not in classes)


def read_config(name: str, whole: dict[str, Any]) -> tuple[Decoder, list[str]]:
    """In the type that it was saved in, with notes."""
    try:
        text = msgspec.convert(whole.get("text_config") or whole, dict[str, Any])
        kind = str(text.get("model_type"))
        if kind not in _TYPES:
            fix = f"Give --dim sequence=N for one pass, export it to ONNX, or use one of: {some(list(_TYPES), 20)}"
            raise EdgemeterError(name, f"edgemeter does not know the architecture {brief(kind, 40)}", fix)
        architecture, usual = _TYPES[kind]
        config = msgspec.convert(usual | text, _Config)
    except msgspec.ValidationError as error:
        raise EdgemeterError(name, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    experts = config.num_experts or config.num_local_experts or 0
    if experts and (config.decoder_sparse_step != 1 or config.mlp_only_layers or not config.num_experts_per_tok):
        raise EdgemeterError(name, "only some of its layers have experts, or it names no count", "Give its GGUF file")
    sizes = Sizes(
        architecture,
        config.num_hidden_layers,
        config.hidden_size,
        (experts and config.moe_intermediate_size) or config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads or config.num_attention_heads,
        config.head_dim or max(config.hidden_size // config.num_attention_heads, 1),
        config.vocab_size,
        config.tie_word_embeddings,
        experts,
        config.num_experts_per_tok or 0,
        config.shared_expert_intermediate_size,
        config.sliding_window or 0,
        "attn " * config.attention_bias + "ffn" * config.mlp_bias,
    )
    recipe = _RECIPES.get(str(whole.get("dtype") or whole.get("torch_dtype")), "F16")
    return sizes.decoder(recipe), [] if text == whole else ["only its text model was read"]
