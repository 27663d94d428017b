"""The graphs of the networks that a table names by library and constructor. Each is built once, with no weights."""

import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.torch.reader import read_program
from edgemeter.records.errors import brief
from edgemeter.records.files import write_atomic

CACHE = Path(__file__).resolve().parents[2] / "build" / "graphs"
LIBRARIES = ("timm", "torchvision", "keras", "yolox")  # the last is `pip install pixeltable-yolox`
# timm has generators for Keras's MobileNets, at any width, so no TensorFlow is needed.
_KERAS_IN_TIMM = {
    "MobileNet": ("efficientnet", "_gen_mobilenet_v1", "mobilenetv1_100"),
    "MobileNetV2": ("efficientnet", "_gen_mobilenet_v2", "mobilenetv2_100"),
    "MobileNetV3Large": ("mobilenetv3", "_gen_mobilenet_v3", "mobilenetv3_large_100"),
}
_YOLOX_DEPTH_AND_WIDTH = {"yolox_s": (0.33, 0.5), "yolox_m": (0.67, 0.75), "yolox_l": (1.0, 1.0)}


class Recipe(NamedTuple):
    library: str
    constructor: str
    arguments: str  # `alpha=0.5`, `num_classes=3` or `reparameterized`
    side: int

    @staticmethod
    def of(row):
        """None for a row whose network is in none of the libraries."""
        if row["library"] not in LIBRARIES or (row["library"] == "keras" and row["constructor"] not in _KERAS_IN_TIMM):
            return None
        return Recipe(row["library"], row["constructor"], row["arguments"], int(row["input_nchw"].rpartition("x")[2]))

    @property
    def name(self):
        return "-".join(str(part) for part in (self.library, self.constructor, self.side, self.arguments) if part)

    @property
    def options(self):
        pairs = re.findall(r"(\w+)=([0-9.]+)", self.arguments)
        return {key: float(value) if "." in value else int(value) for key, value in pairs}


def _path(name):
    return CACHE / f"{name}.json.xz"


def is_built(name):
    return _path(name).exists()


def graph(name):
    return read_program(name, lzma.decompress(_path(name).read_bytes()), {})


def build(recipe):
    """Why it can't be built, or None."""
    if is_built(recipe.name):
        return None
    CACHE.mkdir(parents=True, exist_ok=True)
    try:
        with quietly():
            data = lzma.compress(_exported_program(recipe))
    except Exception as error:  # a library raises what it meets
        return brief(error, 160)
    write_atomic(_path(recipe.name), data)
    return None


def _exported_program(recipe):
    torch = need("torch", recipe.name)
    try:
        with torch.device("meta"):
            program = _export(torch, recipe)
    except (RuntimeError, NotImplementedError):  # a few constructors compute with tensors
        program = _export(torch, recipe)
    saved = io.BytesIO()
    torch.export.save(program, saved)
    with zipfile.ZipFile(saved) as archive:
        return archive.read(next(each for each in archive.namelist() if each.endswith("models/model.json")))


def _export(torch, recipe):
    """Training branches stay unless the recipe says that they were merged: some were timed with them."""
    module = _module(recipe).eval()
    if "reparameterized" in recipe.arguments:
        module = need("timm.utils", recipe.name).reparameterize_model(module)
    return torch.export.export(module, (torch.zeros(1, 3, recipe.side, recipe.side),))


def _module(recipe):
    options = recipe.options
    if recipe.library == "torchvision":
        if recipe.constructor == "googlenet":
            options |= {"init_weights": False, "aux_logits": False}
        return need("torchvision.models", recipe.name).get_model(recipe.constructor, weights=None, **options)
    timm = need("timm", recipe.name)
    if recipe.library == "keras":
        module, generator, variant = _KERAS_IN_TIMM[recipe.constructor]
        return getattr(getattr(timm.models, module), generator)(variant, options["alpha"])
    if recipe.library == "yolox":
        return _yolox(*_YOLOX_DEPTH_AND_WIDTH[recipe.constructor], options["num_classes"])
    config = timm.get_pretrained_cfg(recipe.constructor)
    if config and config.fixed_input_size and config.input_size[2] != recipe.side:
        options["img_size"] = recipe.side
    return timm.create_model(recipe.constructor, exportable=True, **options)


def _yolox(depth, width, classes):
    from yolox.models import YoloPafpn, YoloxHead, YoloxModule

    head = YoloxHead(classes, width)
    head.decode_in_inference = False
    return YoloxModule(YoloPafpn(depth, width), head)
