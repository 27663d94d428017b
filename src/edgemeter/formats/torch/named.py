"""Models by name: `timm:NAME`, `torchvision:NAME` and `hf:ID_OR_FOLDER`, built by their own libraries.

No pickle is loaded, and no code from a model's repository is run.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.hub import hub_file
from edgemeter.formats.input_shapes import InputShapes, dims_of
from edgemeter.formats.torch.hugging_face import build_transformer
from edgemeter.formats.torch.modules import USE_RANDOM, Built, Weights, example_inputs, pixel_scaling
from edgemeter.records.errors import EdgemeterError, brief, some


def build(name: str, shapes: InputShapes, weights: Weights) -> Built:
    """With "none", it is on PyTorch's meta device, where weights take no memory."""
    library, _, own = name.partition(":")
    need("transformers" if library == "hf" else library, name)
    torch, make = need("torch", name), _BUILDERS[library]
    with quietly(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            if weights == "none":
                with suppress(RuntimeError), torch.device("meta"):  # a few constructors compute with tensors
                    return make(name, own, shapes, weights)
            built = make(name, own, shapes, weights)
        except (EdgemeterError, MemoryError):
            raise
        except Exception as error:  # a library raises what it meets
            cause = f"{library} could not build it ({brief(error, 200)})"
            raise EdgemeterError(name, cause, "Build it in Python, and pass it as edgemeter.TorchModel") from error
        if weights == "random":
            _enliven(torch, built.module)
            built = replace(built, notes=(*built.notes, "its weights are random, so it will do for timing only"))
    return built


def _enliven(torch: Any, module: Any) -> None:
    """Untrained biases and scales are zeros and ones, which exporters remove and which hide whole branches."""
    with torch.no_grad():
        for each in module.parameters():
            if each.is_floating_point() and each.numel() and (each.min() == each.max()):
                each.add_(0.1 + 0.1 * torch.rand_like(each))


def _unknown(name: str, own: str, known: Iterable[str]) -> EdgemeterError:
    fix = f"Use one such as {some(get_close_matches(own, known := list(known)) or known, 3)}"
    return EdgemeterError(name, f"{name.partition(':')[0]} has no model of this name", fix)


def _timm(name: str, own: str, shapes: InputShapes, weights: Weights) -> Built:
    timm = need("timm", name)
    if ":" in own or not timm.is_model(own):
        raise _unknown(name, own, timm.list_models())
    config = timm.get_pretrained_cfg(own) or timm.models.PretrainedCfg()
    channels, height, width = config.input_size
    sides: list[int | str] = ["side", "side"] if height == width or "side" in dims_of(shapes) else [height, width]
    sides = ["height", "width"] if len(shapes) else sides
    inputs, notes = example_inputs(name, {"x": ["batch", channels, *sides]}, shapes, {"side": height})
    size, options = tuple(inputs["x"].shape[2:]), dict[str, Any]()
    if config.fixed_input_size and size != (height, width):
        options["img_size"] = size[0] if size[0] == size[1] else size
    if weights == "pretrained":
        if not config.hf_hub_id:
            raise EdgemeterError(name, "timm has no safetensors weights for it", USE_RANDOM)
        file = hub_file(name, config.hf_hub_id, "model.safetensors", USE_RANDOM)
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": file, "custom_load": False}}
    module = timm.create_model(own, exportable=True, **options)
    return Built(module, tuple(inputs.values()), name, tuple(notes), pixel_scaling(config.mean, config.std))


def _torchvision(name: str, own: str, shapes: InputShapes, weights: Weights) -> Built:
    models = need("torchvision.models", name)
    known = [each for part in (models, models.segmentation) for each in models.list_models(module=part)]
    if own not in known:
        raise _unknown(name, own, known)
    if weights == "pretrained":
        fix = f"Use timm's copy if it has one, such as timm:resnet18.tv_in1k. Or g{USE_RANDOM[1:]}"
        raise EdgemeterError(name, "torchvision's weights are pickles, which are never loaded", fix)
    side = (models.get_model_weights(own).DEFAULT.transforms.keywords or {}).get("crop_size", 520)
    sides: list[int | str] = ["height", "width"] if len(shapes) else ["side", "side"]
    inputs, notes = example_inputs(name, {"x": ["batch", 3, *sides]}, shapes, {"side": side})
    options: dict[str, Any] = (
        {"init_weights": False, "aux_logits": False} if own in ("googlenet", "inception_v3") else {}
    )
    options |= {"image_size": inputs["x"].shape[2]} if own.startswith("vit_") else {}
    options |= {"weights_backbone": None} if own in models.list_models(module=models.segmentation) else {}
    return Built(models.get_model(own, weights=None, **options), tuple(inputs.values()), name, tuple(notes), "imagenet")


_BUILDERS = {"timm": _timm, "torchvision": _torchvision, "hf": build_transformer}
