"""Untrained PyTorch modules of the networks that tables name, each with an example of its input.

Three libraries are no extra of the package: `pip install pixeltable-yolox pytorchcv ultralytics`.
"""

import os

from edgemeter.formats.extras import need

# timm has generators for Keras's MobileNets, at any width, so no TensorFlow is needed.
_KERAS_IN_TIMM = {
    "MobileNet": ("efficientnet", "_gen_mobilenet_v1", "mobilenetv1_100"),
    "MobileNetV2": ("efficientnet", "_gen_mobilenet_v2", "mobilenetv2_100"),
    "MobileNetV3Large": ("mobilenetv3", "_gen_mobilenet_v3", "mobilenetv3_large_100"),
}
_YOLOX_DEPTH_AND_WIDTH = {"yolox_s": (0.33, 0.5), "yolox_m": (0.67, 0.75), "yolox_l": (1.0, 1.0)}
_ULTRALYTICS_ALIASES = {"FastSAM_s": ("yolov8s-seg", 1), "FastSAM_x": ("yolov8x-seg", 1)}  # with their classes
_ULTRALYTICS_ALIASES |= {"yolov5mu": ("yolov5m", 80), "yolov3_tinyu": ("yolov3-tiny", 80)}

_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_RESNET101 = {"model_type": "resnet", "depths": [3, 4, 23, 3], "out_features": ["stage4"]}
_RESNET50 = _RESNET101 | {"depths": [3, 4, 6, 3]}
# Each checkpoint's class, and where its configuration differs from that class's defaults.
_TEXT = {
    "albert_base_v2_hf": ("AlbertForMaskedLM", _BASE),
    "bert_base_uncased_hf": ("BertForMaskedLM", {}),
    "distil_bert_base_uncased_hf": ("DistilBertForMaskedLM", {}),
    "electra_bert_base_discrim_google": ("ElectraForPreTraining", _BASE | {"embedding_size": 768}),
    "mobile_bert_uncased_google": ("MobileBertForMaskedLM", {"classifier_activation": False}),
}
_VISION = {
    "segformer_base": ("SegformerForSemanticSegmentation", {"num_labels": 150}),
    "SegformerForSemanticSegmentation": ("SegformerForSemanticSegmentation", {}),
    "depth_anything": ("DepthAnythingForDepthEstimation", {}),
    "detr_resnet50": ("DetrForObjectDetection", {"num_labels": 91, "backbone_config": _RESNET50}),
    "detr_resnet101": ("DetrForObjectDetection", {"num_labels": 91, "backbone_config": _RESNET101}),
    "conditional_detr_resnet50": (
        "ConditionalDetrForObjectDetection",
        {"num_labels": 91, "backbone_config": _RESNET50},
    ),
}


def is_known(library, constructor):
    listed = {"keras": _KERAS_IN_TIMM, "yolox": _YOLOX_DEPTH_AND_WIDTH, "transformers": _TEXT | _VISION}
    return library in LIBRARIES and constructor in listed.get(library, [constructor])


def module_and_input(recipe):
    torch = need("torch", recipe.name)
    need("torchvision", recipe.name)  # most libraries import it, which can fail unless `need` has
    is_text = recipe.library == "transformers" and recipe.constructor in _TEXT
    example = torch.zeros(1, recipe.side, dtype=torch.long) if is_text else torch.zeros(1, 3, recipe.side, recipe.side)
    return LIBRARIES[recipe.library](recipe).eval(), example


def _timm(recipe):
    """Training branches stay unless the recipe says that they were merged: some were timed with them."""
    timm, options = need("timm", recipe.name), recipe.options
    config = timm.get_pretrained_cfg(recipe.constructor)
    if config and config.fixed_input_size and config.input_size[2] != recipe.side:
        options["img_size"] = recipe.side
    module = timm.create_model(recipe.constructor, exportable=True, **options).eval()
    return timm.utils.reparameterize_model(module) if "reparameterized" in recipe.arguments else module


def _torchvision(recipe):
    options = recipe.options
    if recipe.constructor in ("googlenet", "inception_v3"):
        options |= {"init_weights": False, "aux_logits": False}
    if recipe.constructor.startswith(("deeplabv3", "fcn")):
        options["weights_backbone"] = None  # which it would download
    return need("torchvision.models", recipe.name).get_model(recipe.constructor, weights=None, **options)


def _pytorchcv(recipe):
    from pytorchcv.model_provider import get_model

    return get_model(recipe.constructor)


def _keras(recipe):
    module, generator, variant = _KERAS_IN_TIMM[recipe.constructor]
    return getattr(getattr(need("timm", recipe.name).models, module), generator)(variant, recipe.options["alpha"])


def _yolox(recipe):
    from yolox.models import YoloPafpn, YoloxHead, YoloxModule

    depth, width = _YOLOX_DEPTH_AND_WIDTH[recipe.constructor]
    head = YoloxHead(recipe.options["num_classes"], width)
    head.decode_in_inference = False
    return YoloxModule(YoloPafpn(depth, width), head)


def _ultralytics(recipe):
    os.environ["YOLO_OFFLINE"] = "true"  # or it looks for a network, and reports its use
    from ultralytics.nn import tasks

    name, classes = _ULTRALYTICS_ALIASES.get(recipe.constructor, (recipe.constructor.replace("_", "-"), 80))
    model_class = tasks.SegmentationModel if name.endswith("-seg") else tasks.DetectionModel
    model = model_class(f"{name}.yaml", nc=classes, verbose=False).eval().fuse(verbose=False)
    head = model.model[-1]
    head.export, head.format = True, "onnx"
    return model


def _transformers(recipe):
    class_name, differences = (_TEXT | _VISION)[recipe.constructor]
    model_class = getattr(need("transformers", recipe.name), class_name)
    return model_class(model_class.config_class(**differences, **recipe.options, attn_implementation="eager"))


LIBRARIES = {
    "timm": _timm,
    "torchvision": _torchvision,
    "pytorchcv": _pytorchcv,
    "keras": _keras,
    "yolox": _yolox,
    "ultralytics": _ultralytics,
    "transformers": _transformers,
}
