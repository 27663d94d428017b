"""`hf:FOLDER`: a Hugging Face model, from its `config.json` alone."""

from collections.abc import Iterator
from typing import Any

import msgspec

from edgemeter.formats.language.config_keys import Config, text_config, vision_config
from edgemeter.formats.language.config_sizes import sizes_of, vision_of
from edgemeter.formats.language.decoder import MAX_LAYERS, Decoder, Vision
from edgemeter.formats.language.defaults import MODEL_TYPES
from edgemeter.graph.model import PastLimit
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.tokens import MAX_TOKENS

_FLOAT_RECIPES = {"float32": "F32", "bfloat16": "BF16"}
_RECIPES_BY_BITS = {2: "Q2_K", 3: "Q3_K_S", 4: "4BIT", 5: "Q5_K_S", 6: "Q6_K", 8: "W8A8"}
_BITS_BY_METHOD = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4}  # those that state no count
_GENERATING_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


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
            fix = f"Give --dim sequence=N for one pass, export it to ONNX, or use one of: {some(list(MODEL_TYPES), 12)}"
            raise EdgemeterError(name, f"edgemeter does not know the architecture {brief(kind, 40)}", fix)
        architecture, defaults = MODEL_TYPES[kind]
        config = text_config(text, defaults)
    except msgspec.ValidationError as error:
        raise EdgemeterError(name, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    if config.num_hidden_layers > MAX_LAYERS:
        raise PastLimit(f"it has more than {MAX_LAYERS:,} layers")
    classes = _classes(whole)
    has_no_head = bool(classes) and not any(each.endswith(_GENERATING_HEADS) for each in classes)
    # A multimodal model's text attends both ways over its image, and still generates.
    embeds = is_pooled or has_no_head or (text == whole and config.use_bidirectional_attention in (True, "all"))
    is_tied = config.tie_word_embeddings or whole.get("tie_word_embeddings") is True
    recipe, quantization = _recipe(text | whole)
    decoder = sizes_of(name, architecture, config, tied=is_tied or embeds).decoder(recipe or "F16")
    vision = None if embeds else _vision(whole, config.hidden_size)
    notes = [] if vision or not (text != whole or "vision_config" in whole) else ["only its text model was read"]
    if recipe and quantization:
        notes.append(f"its config states {quantization}, so its weights were read as {recipe}")
    return decoder._replace(
        vision=vision,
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
    if method == "mxfp4" and "modules_to_not_convert" in stated:  # only the experts are
        return "MXFP4", "mxfp4 for its experts"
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


def _max_tokens(config: Config) -> int:
    """Scaled positions may reach past the stated limit."""
    match config.rope_scaling:
        case {"factor": int(factor) | float(factor), "original_max_position_embeddings": int(original)}:
            return max(config.max_position_embeddings or 0, int(min(factor, MAX_TOKENS) * min(original, MAX_TOKENS)))
    return config.max_position_embeddings or 0


def _vision(whole: dict[str, Any], text_width: int) -> Vision | None:
    """None unless it states the sizes of a vision transformer."""
    stated = whole.get("vision_config")
    try:
        return vision_of(vision_config(whole | stated), text_width) if isinstance(stated, dict) else None
    except msgspec.ValidationError:
        return None
