"""A published table as the fit takes it, and the graphs and kernels of the networks that it names."""

import csv
import json
import lzma
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import constructors
import micro_networks
import numpy as np
import recipes

from edgemeter import Setup
from edgemeter.formats.input_shapes import with_dims
from edgemeter.formats.ncnn.param import Layer, param_text
from edgemeter.formats.reading import read_bytes
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.predictor.lowering import lower_for
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.fit.table_fit import RULES

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"

_LIBRARIES = tuple(f"{each}-" for each in (*constructors.LIBRARIES, "yolobench"))
_ANY_SIDE = {"yolobench": "yolobench/graphs", "ultralytics": "ultralytics-graphs"}  # folders, by library

_MICRO_FAMILIES = "ad01 kws cifar10 mnist miniresnet fdmobilenet mobilenet_v2 ssd_mobilenet_v1 ssd_mobilenet_v2"
# The first pattern that a network's name has is its family, in every table.
FAMILIES = {
    **{f"yolo{version}": f"^yolo{version}" for version in "34567x"},
    "yolo8": "^(yolo(v?8|v10|11|v3_tinyu|v5mu)|FastSAM)",  # Ultralytics' share their blocks and their head
    "mcunet": "^micro-(mcunet|proxyless)",
    "micro resnet": "^micro-(pretrainedResnet|resnet)",
    "micro mobilenet": "^micro-(vww|mbnet|yamnet|mobilenet_v1)",
    **{f"micro {name}": f"^micro-(st_)?{name}" for name in _MICRO_FAMILIES.split()},
    "bert": "bert",
    "detr": "detr",
    "segformer": "(?i)segformer",
    "regnet": "regnet",
    "resnext": "resnext",
    "video": "r2plus1d|r3d|mc3",
    "botnet": "botne[tx]|lambda_resnet",
    "resnet": "resnet",
    "maxvit": "maxx?vit|coatnet",
    "efficientformer": "efficientformer",
    "mobilevit": "mobilevit",
    "efficientvit": "efficientvit",
    "vit": "^(deit|vit|beit|flexivit|vision_transformer|depth_anything)",
    "swin": "swin",
    "levit": "levit",
    "mobilenet_v3": "(?i)mobilenet_?v3",
    "mobilenet_v2": "(?i)mobilenet_?v2",
    "mobilenet_v4": "mobilenetv4",
    "mobilenet": "(?i)mobilenet",
    "mixnet": "mixnet",
    "ghostnet": "ghostnet",
    "vovnet": "vovnet",
    "densenet": "densenet",
    "darknet": "cs3",
    "xception": "xception",
    "mnasnet": "mnasnet|proxyless|fbnet|spnasnet",
    "efficientnet": "efficientnet",
    "shufflenet": "shufflenet|nanodet|FastestDet|fastestv2",
    "inception": "inception|googlenet",
    "plain": "vgg|alexnet|diracnet",
    "dla": "^dla",
}
TRANSFORMERS = {"vit", "swin", "levit", "mobilevit", "efficientvit", "focalnet", "poolformer", "swiftformer"}
TRANSFORMERS |= {"botnet", "cait", "coat", "crossvit", "edgenext", "gmlp", "maxvit", "pvt", "xcit"}
TRANSFORMERS |= {"bert", "detr", "segformer"}


class Row(NamedTuple):
    network: str
    precision: str | None  # that the graph is priced in
    ms: float
    mj: float | None = None
    rules: tuple[str, ...] = RULES  # of the runtime that ran it

    @property
    def kernels(self):
        return kernels(self.network, self.precision, self.rules)

    @property
    def family(self):
        return family_of(self.network)


class Table(NamedTuple):
    name: str
    setup: Setup
    kin: tuple[str, ...]  # ever narrower groups of tables that behave alike
    credit: str
    date: str  # of the source
    rows: list[Row]
    note: str | None = None
    teaches_widest: bool = True  # if not, it only learns from the other tables of its runtime and processor
    is_shipped: bool = True  # if not, it only teaches its kin


@cache
def family_of(network):
    name = network.split("-")[1] if network.startswith(_LIBRARIES) else network
    found = (family for family, pattern in FAMILIES.items() if re.search(pattern, name))
    return next(found, re.match("[a-zA-Z]+", name)[0])


def pooled(tables, average=np.nanmean):
    """The rows of a typical device: each one's average, once every table's own pace is taken out."""
    items = {item: index for index, item in enumerate(dict.fromkeys(row[:2] for each in tables for row in each.rows))}
    logs, paces = np.full((len(tables), len(items)), np.nan), np.zeros(len(tables))
    for own, table in zip(logs, tables, strict=True):
        own[[items[row[:2]] for row in table.rows]] = np.log([row.ms for row in table.rows])
    for _ in range(6):
        typical = average(logs - paces[:, None], axis=0)
        paces = average(logs - typical, axis=1)
    return [Row(*item, ms, rules=tables[0].rows[0].rules) for item, ms in zip(items, np.exp(typical), strict=True)]


def rounded(values):
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def records(path):
    with (lzma.open if path.endswith(".xz") else open)(DATA / path, "rt", newline="") as file:
        return list(csv.DictReader(file))


@cache
def ncnn_graphs():
    return {(each := json.loads(line))["model"]: each for line in (DATA / "ncnn-benchmark/graphs.jsonl").open()}


def ncnn_param(network):
    """The text of its `.param` file, and its input's shape."""
    found = ncnn_graphs()[network]
    layers = [
        Layer(n["op"], n["name"], n["inputs"], n["outputs"], {int(key): value for key, value in n["params"].items()})
        for n in found["nodes"]
    ]
    return param_text(layers), (1, *found["input_chw"])


@cache
def graph(network):
    if network in ncnn_graphs():
        text, shape = ncnn_param(network)
        return read_bytes(network, text.encode(), {"": shape})
    library, _, rest = network.partition("-")
    if library == "micro":
        return micro_networks.graph(DATA, network)
    constructor, _, side = rest.rpartition("-")
    if library in _ANY_SIDE and (path := DATA / _ANY_SIDE[library] / f"{constructor}.onnx.xz").exists():
        return read_bytes(network, lzma.decompress(path.read_bytes()), with_dims(None, {"side": int(side)}))
    if not is_stored(network):
        return recipes.graph(network)
    return read_bytes(network, lzma.decompress((DATA / "graphs" / f"{network}.onnx.xz").read_bytes()))


def is_stored(network):
    return (DATA / "graphs" / f"{network}.onnx.xz").exists()


@cache
def kernels(network, precision, rules):
    """None for a network with an op that has no cost."""
    lowered = lower_for(graph(network), frozenset(rules), ANY_FORMAT, precision=precision)
    return None if lowered.unpriced else Kernels.of([kernel.row() for kernel in lowered.kernels])
