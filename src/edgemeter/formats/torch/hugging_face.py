"""`hf:ID_OR_FOLDER`, built by transformers from a config that has been vetted."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.hub import config_of, repository
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.language.decoder import MAX_LAYERS
from edgemeter.formats.torch.modules import USE_RANDOM, Built, Declared, Weights, example_inputs, pixel_scaling
from edgemeter.records.errors import EdgemeterError, brief, some

_SEQUENCE, _SAMPLES = 128, 16000  # tokens, and a second of sound
_COUNT_OF_LAYERS = re.compile(r"(^|_)(layers?|depths?|blocks)$")
_TRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")


def _vetted(settings: Any) -> Any:
    """Without the keys that can name code or weights to fetch."""
    if not isinstance(settings, dict):
        return settings
    fetches = ("auto_map", "quantization_config", "transformers_weights")
    kept = {
        key: x for key, x in settings.items() if key[:1] != "_" and "implementation" not in key and key not in fetches
    }
    return {key: key != "use_pretrained_backbone" and _vetted(value) for key, value in kept.items()}


def _check_depth(name: str, settings: Any) -> None:
    """Before anything is built, which for so many layers would take minutes."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        _check_depth(name, value)
        counts = value if isinstance(value, list) else [value]
        if _COUNT_OF_LAYERS.search(key) and any(isinstance(count, int) and count > MAX_LAYERS for count in counts):
            raise EdgemeterError(name, f"its {brief(key, 40)} is past the limit of {MAX_LAYERS:,}", "Use fewer layers")


def build_transformer(name: str, own: str, shapes: InputShapes, weights: Weights) -> Built:
    library, settings = need("transformers", name), config_of(name)
    if (kind := str(settings.get("model_type"))) not in library.CONFIG_MAPPING:
        cause = (
            f"transformers does not know the architecture {brief(kind, 40)}, and a repository's own code is never run"
        )
        raise EdgemeterError(name, cause, "Export it to ONNX")
    _check_depth(name, settings)
    config, notes = library.CONFIG_MAPPING[kind].from_dict(_vetted(settings)), []
    config.use_cache, config._attn_implementation = False, "eager"
    listed = str(next(iter(config.architectures or ()), ""))
    kind_of_model = getattr(library, listed, None)
    if listed.endswith(_TRAINING_HEADS):
        notes.append(f"the head of {listed} is for training, and was left out")
    if notes or not (isinstance(kind_of_model, type) and issubclass(kind_of_model, library.PreTrainedModel)):
        kind_of_model = library.MODEL_MAPPING[type(config)]
    has_pooler = notes and "add_pooling_layer" in inspect.signature(kind_of_model).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    if weights == "pretrained":
        module = _pretrained(name, kind_of_model, config, options, notes)
    else:
        module = kind_of_model(config, **options).float()
    if settings.get("quantization_config") or settings.get("quantization"):
        notes.append("its config states a quantization, and its float form was read; --precision prices another")
    declared, usual = _declared(name, module, config)
    inputs, more = example_inputs(name, declared, shapes, usual)
    if (longest := getattr(config, "max_position_embeddings", None)) and "input_ids" in inputs:  # noqa: SIM102
        if inputs["input_ids"].shape[1] > longest:
            raise EdgemeterError(name, f"it takes at most {longest} tokens", "Lower --dim sequence")
    if "pixel_values" in inputs and inputs["pixel_values"].shape[2] != usual["side"]:  # noqa: SIM102
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            inputs["interpolate_pos_encoding"] = True
    pixels = None
    if weights == "pretrained" and "pixel_values" in inputs:
        with suppress(EdgemeterError):
            scaling = config_of(name, "preprocessor_config.json")
            pixels = pixel_scaling(scaling.get("image_mean"), scaling.get("image_std"))
    tokenize = _tokenizer(name, inputs["input_ids"].shape[1]) if "input_ids" in inputs else None
    return Built(module, inputs, name, (*notes, *more), pixels, tokenize)


def _pretrained(name: str, kind: Any, config: Any, options: dict[str, Any], notes: list[str]) -> Any:
    if "quantization_config" in config_of(name):
        raise EdgemeterError(name, "its weights are quantized already", "Name the float model")
    options = options | {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    try:
        module, loaded = kind.from_pretrained(repository(name), config=config, use_safetensors=True, **options)
    except OSError as error:
        raise EdgemeterError(name, f"no safetensors weights were found ({brief(error, 120)})", USE_RANDOM) from error
    if missing := sorted(loaded["missing_keys"]):
        notes.append(f"its files hold no weights for {some(missing, 3)}, so those are random")
    return module


def _declared(name: str, module: Any, config: Any) -> tuple[Declared, dict[str, int]]:
    """Its inputs, and the usual sizes of their dimensions."""
    taken, seeing = inspect.signature(module.forward).parameters, getattr(config, "encoder", None) or config
    side = getattr(seeing, "image_size", None) or 224
    frames = 2 * getattr(config, "max_source_positions", 1500)
    known: dict[str, Declared] = {
        "input_ids": {key: ["batch", "sequence"] for key in ("input_ids", "attention_mask") if key in taken},
        "pixel_values": {"pixel_values": ["batch", getattr(seeing, "num_channels", 3), "side", "side"]},
        "input_features": {"input_features": ["batch", getattr(config, "num_mel_bins", 80), frames]},
        "input_values": {"input_values": ["batch", "sequence"]},
    }
    if not (declared := known.get(main := str(module.main_input_name))):
        raise EdgemeterError(
            name, f"its input {main} is of no known shape", "Pass it in Python, as edgemeter.TorchModel"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in taken:
        declared["decoder_input_ids"] = ["batch", "sequence"]
    tokens = min(_SEQUENCE, getattr(config, "max_position_embeddings", None) or _SEQUENCE)
    return declared, {
        "side": side if isinstance(side, int) else side[0],
        "sequence": _SAMPLES if main == "input_values" else tokens,
    }


def _tokenizer(name: str, length: int) -> Callable[[str], Mapping[str, Any]]:
    @cache
    def loaded() -> Any:
        try:
            with quietly():
                found = need("transformers", name).AutoTokenizer.from_pretrained(
                    repository(name), trust_remote_code=False
                )
        except Exception as error:
            cause = f"its tokenizer did not load ({brief(error, 120)})"
            raise EdgemeterError(name, cause, "Give --data as .npz files of token ids") from error
        found.pad_token = found.pad_token or found.eos_token
        return found

    return lambda line: loaded()(line, padding="max_length", truncation=True, max_length=length, return_tensors="np")
