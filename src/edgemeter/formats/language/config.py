"""`hf:FOLDER`: a Hugging Face model, from its `config.json` alone."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from edgemeter.formats.language.decoder import ARCHITECTURES, MAX_LAYERS, Decoder, every_but_last
from edgemeter.formats.language.defaults import MODEL_TYPES
from edgemeter.formats.language.sizes import Sizes
from edgemeter.graph.model import PastLimit
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.tokens import MAX_TOKENS

_FLOAT_RECIPES = {"float32": "F32", "bfloat16": "BF16"}
_RECIPES_BY_BITS = {2: "Q2_K", 3: "Q3_K_S", 4: "4BIT", 5: "Q5_K_S", 6: "Q6_K", 8: "W8A8"}
_BITS_BY_METHOD = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4}  # those that state no count
_GENERATING_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class _Config(msgspec.Struct):
    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1)]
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
    layer_types: list[str] | None = None
    sliding_window_pattern: _Size | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=0)] | None = None
    rope_scaling: dict[str, Any] | None = None
    use_bidirectional_attention: bool | None = None


def _classes(whole: dict[str, Any]) -> list[str]:
    listed = whole.get("architectures")
    return list(map(str, listed)) if isinstance(listed, list) else []


def is_language_model(whole: dict[str, Any]) -> bool:
    """One that generates text, or one of a known architecture that embeds it. Not one with a head for another task."""
    text, classes = whole.get("text_config") or whole, _classes(whole)
    is_known = isinstance(text, dict) and str(text.get("model_type")) in MODEL_TYPES
    has_other_head = any("For" in name and not name.endswith(_GENERATING_HEADS) for name in classes)
    return any(name.endswith("ForCausalLM") for name in classes) or (is_known and not has_other_head)


def read_config(name: str, whole: dict[str, Any], *, is_pooled: bool = False) -> tuple[Decoder, list[str]]:
    """In the type that it was saved in, with notes. `is_pooled` says that its folder makes it an embedding model."""
    try:
        text = msgspec.convert(whole.get("text_config") or whole, dict[str, Any])
        kind = str(text.get("model_type"))
        if kind not in MODEL_TYPES:
            fix = f"Give --dim sequence=N for one pass, export it to ONNX, or use one of: {some(list(MODEL_TYPES), 20)}"
            raise EdgemeterError(name, f"edgemeter does not know the architecture {brief(kind, 40)}", fix)
        architecture, defaults = MODEL_TYPES[kind]
        config = msgspec.convert(defaults | text, _Config)
    except msgspec.ValidationError as error:
        raise EdgemeterError(name, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    if config.num_hidden_layers > MAX_LAYERS:
        raise PastLimit(f"it has more than {MAX_LAYERS:,} layers")
    classes = _classes(whole)
    has_no_head = bool(classes) and not any(each.endswith(_GENERATING_HEADS) for each in classes)
    # A multimodal model's text attends both ways over its image, and still generates.
    embeds = is_pooled or has_no_head or (text == whole and bool(config.use_bidirectional_attention))
    is_tied = config.tie_word_embeddings or whole.get("tie_word_embeddings") is True
    recipe, quantization = _recipe(text | whole)
    decoder = _sizes(name, architecture, config, tied=is_tied or embeds).decoder(recipe or "F16")
    notes = [] if text == whole else ["only its text model was read"]
    if recipe and quantization:
        notes.append(f"its config states {quantization}, so its weights were read as {recipe}")
    return decoder._replace(
        windowed=_windowed(architecture, config),
        max_tokens=_max_tokens(config),
        embeds=embeds,
        unknown_quantization=None if recipe else quantization,
    ), notes


def _recipe(settings: dict[str, Any]) -> tuple[str | None, str | None]:
    """The type of its weights, if one fits, and its quantization in words. A quantized config keeps a float `dtype`."""
    stated = settings.get("quantization_config") or settings.get("quantization") or settings.get("compression_config")
    if not stated:
        return _FLOAT_RECIPES.get(str(settings.get("dtype") or settings.get("torch_dtype")), "F16"), None
    stated = stated if isinstance(stated, dict) else {}
    method = str(stated.get("quant_method") or stated.get("mode") or "quantization")
    counts = set(_bit_counts(stated)) or {_BITS_BY_METHOD.get(method, 0)}
    if len(counts) == 1 and (bits := counts.pop()) in _RECIPES_BY_BITS:
        return _RECIPES_BY_BITS[bits], f"{brief(method, 40)} in {bits} bits"
    return None, brief(method, 40)


def _bit_counts(stated: dict[str, Any]) -> Iterator[int]:
    """Of the weights, as GPTQ, AWQ, MLX, HQQ, bitsandbytes and compressed-tensors each write them."""
    if isinstance(bits := stated.get("bits") or stated.get("w_bit") or stated.get("nbits"), int):
        yield bits
        return
    yield from (bits for bits in (4, 8) if stated.get(f"load_in_{bits}bit"))
    groups = stated.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"num_bits": int(bits)}}:
                yield bits


def _windowed(architecture: str, config: _Config) -> tuple[bool, ...]:
    if ARCHITECTURES[architecture] == 1:  # llama.cpp gives it a whole cache in every layer
        return ()
    if config.layer_types and len(config.layer_types) == config.num_hidden_layers:
        return tuple(kind == "sliding_attention" for kind in config.layer_types)
    return every_but_last(config.sliding_window_pattern, config.num_hidden_layers)


def _max_tokens(config: _Config) -> int:
    """Scaled positions may reach past the stated limit."""
    match config.rope_scaling:
        case {"factor": int(factor) | float(factor), "original_max_position_embeddings": int(original)}:
            return max(config.max_position_embeddings or 0, int(min(factor, MAX_TOKENS) * min(original, MAX_TOKENS)))
    return config.max_position_embeddings or 0


def _sizes(name: str, architecture: str, config: _Config, *, tied: bool) -> Sizes:
    experts = config.num_experts or config.num_local_experts or 0
    if experts and (config.decoder_sparse_step != 1 or config.mlp_only_layers or not config.num_experts_per_tok):
        raise EdgemeterError(name, "only some of its layers have experts, or it names no count", "Give its GGUF file")
    return Sizes(
        architecture,
        config.num_hidden_layers,
        config.hidden_size,
        (experts and config.moe_intermediate_size) or config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads or config.num_attention_heads,
        config.head_dim or max(config.hidden_size // config.num_attention_heads, 1),
        config.vocab_size,
        tied,
        experts,
        config.num_experts_per_tok or 0,
        config.shared_expert_intermediate_size,
        config.sliding_window or 0,
        "attn " * config.attention_bias + "ffn" * config.mlp_bias,
    )
