"""The predictor file: one JSON document of plain data."""

import math
import os
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from edgemeter.formats.catalog import FORMATS
from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.footprint import AMOUNTS
from edgemeter.lowering.rows import KernelKey
from edgemeter.lowering.rules.table import unknown_rules
from edgemeter.lowering.static_memory import STATIC_AMOUNTS
from edgemeter.predictor.domain import TrainingDomain
from edgemeter.predictor.features import is_feature
from edgemeter.predictor.machine import Machine
from edgemeter.predictor.quantities.energy import EnergyModel
from edgemeter.predictor.quantities.memory import MemoryModel
from edgemeter.predictor.threads import Scaling
from edgemeter.records.documents import decode_stored, encode_json
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.records.files import StrPath, check_output, decode_unicode, read_bytes, write_atomic
from edgemeter.records.results.evaluation import Evaluation, Scores
from edgemeter.records.setup import Setup

FORMAT_VERSION = 3
SUFFIX = ".predictor"
TREE_NODE = np.dtype([("feature", "<u2"), ("child", "<u4"), ("number", "<f4")])
MAX_TREE_DEPTH = 16
RULE = r"^(?!block:)|^block:[1-9][0-9]{0,2}$"

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Spread = Annotated[float, msgspec.Meta(ge=0, le=10)]
_REBUILD = "Make one with `edgemeter build -o FILE`"


class CostModel(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of kernel: ms = sum(coefficient * feature) * exp(sum of trees)."""

    samples: int
    spread: _Spread  # of the logarithm of one kernel's time
    coefficients: dict[str, _Amount]
    limits: dict[str, _Amount]  # the largest values that it was trained on
    trees: Annotated[tuple[int, ...], msgspec.Meta(max_length=4096)] = ()  # roots, in `tree_nodes`


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """How a predictor was adapted from another."""

    source: str
    count: int  # of measurements
    freedom: str
    factor: float  # the median of measured over what the source predicted
    before: Scores  # the source's, on those measurements
    kin: dict[str, float] = {}  # where the source is a blend of the catalogue's predictors: each one's share
    never_seen: tuple[str, ...] = ()  # sorts of layer that no measurement had, and whose costs are only scaled


class Caveat(msgspec.Struct, frozen=True):
    """What a table's source leaves open of the `kinds` of kernel that it never timed."""

    message: str
    most: Annotated[float, msgspec.Meta(ge=1, le=1000)]  # times as long
    least: Annotated[float, msgspec.Meta(gt=0, le=1)]
    kinds: tuple[KernelKey, ...]


class PredictorFile(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgemeter.predictor"
    version: int = FORMAT_VERSION
    date: str | None = None
    setup: Setup
    model_format: str  # that the runtime reads
    seconds: float | None = None
    yardstick_ms: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    memory_yardstick_ms: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    rules: tuple[Annotated[str, msgspec.Meta(pattern=RULE)], ...]
    spread: _Spread  # of the logarithm of a whole model's time, beyond its kernels' own
    validation: Evaluation | None = None
    calibration: Calibration | None = None
    notes: tuple[str, ...] = ()  # said with every prediction
    caveat: Caveat | None = None
    scope: str | None = None  # what it was trained on, said when a model is outside that
    credit: str | None = None  # the source and licence of its data
    familiar: TrainingDomain | None = None
    memory: MemoryModel | None = None
    flash: MemoryModel | None = None  # of a microcontroller: the weights and the runtime's code
    energy: EnergyModel | None = None
    scalings: tuple[Scaling, ...] = ()  # to more threads. One with the threads of `setup` applies to every kernel
    machine: Machine | None = None
    kinds: dict[KernelKey, CostModel]
    tree_features: tuple[str, ...] = ()
    tree_depth: Annotated[int, msgspec.Meta(ge=0, le=MAX_TREE_DEPTH)] = 0
    # A split goes to `child` when its feature is at most `number`, else to `child + 1`.
    # A leaf is its own child, and `number` is its value.
    tree_nodes: bytes = b""


def thread_counts(stored: PredictorFile) -> list[int]:
    return sorted({stored.setup.threads or 0, *(scaling.threads for scaling in stored.scalings)} - {0})


def scaled(stored: PredictorFile, scaling: Scaling) -> PredictorFile:
    """As if it had been built with the threads of one of its scalings."""
    setup = msgspec.structs.replace(stored.setup, threads=scaling.threads)
    own = {name: getattr(scaling, name) for name in ("yardstick_ms", "spread", "validation")}
    return msgspec.structs.replace(stored, setup=setup, scalings=(scaling,), **own)


def at_clock(stored: PredictorFile, khz: int) -> PredictorFile:
    """As if all of its time, the memory's too, followed the clock. A run takes the same energy."""
    assert stored.setup.frequency_khz
    factor = stored.setup.frequency_khz / khz

    def paced(model: CostModel) -> CostModel:
        coefficients = {name: value * factor for name, value in model.coefficients.items()}
        return msgspec.structs.replace(model, coefficients=coefficients)

    return msgspec.structs.replace(
        stored,
        setup=msgspec.structs.replace(stored.setup, frequency_khz=khz),
        yardstick_ms=stored.yardstick_ms and stored.yardstick_ms * factor,
        energy=stored.energy and stored.energy.slowed(factor),
        kinds={key: paced(model) for key, model in stored.kinds.items()},
    )


def read_predictor(path: StrPath) -> PredictorFile:
    return _parsed(path, decode_unicode(read_bytes(path)))


def _parsed(path: StrPath, text: str) -> PredictorFile:
    stored = decode_stored(path, text, "predictor", FORMAT_VERSION, PredictorFile, _REBUILD)
    stored = _from_version_2(stored) if stored.version <= 2 else stored
    used = {name for kind in stored.kinds.values() for name in (*kind.coefficients, *kind.limits)}
    amounts = {name for each in (stored.memory, stored.flash) if each for name in each.coefficients}
    amounts -= {*AMOUNTS, *STATIC_AMOUNTS}
    if unknown := sorted({*filterfalse(is_feature, used.union(stored.tree_features)), *amounts}):
        raise EdgemeterError(path, f"it uses features that this release lacks ({some(unknown)})", "Upgrade edgemeter")
    if unknown := unknown_rules(stored.rules):
        raise EdgemeterError(path, f"it has rules that this release lacks ({some(unknown)})", "Upgrade edgemeter")
    if stored.model_format != ANY_FORMAT and not ((found := FORMATS.get(stored.model_format)) and found.ops_like):
        cause = f"it is for the model format {stored.model_format!r}, which no installed runtime reads"
        raise EdgemeterError(path, cause, "Install that format's plug-in, or upgrade edgemeter")
    has_costs = any(any(kind.coefficients.values()) for kind in stored.kinds.values())
    if not (has_costs and _trees_hold(stored) and all(s.kinds.keys() >= stored.kinds.keys() for s in stored.scalings)):
        raise EdgemeterError(path, "the predictor's cost models are damaged", _REBUILD)
    return stored


@cache
def _version_2_features() -> dict[str, str]:
    """Until then, each tile and each size of cache had features with names of their own."""
    lines = Path(__file__).with_name("version_2_features.tsv").read_text("utf-8").splitlines()
    return dict(line.split("\t") for line in lines)


def _from_version_2(stored: PredictorFile) -> PredictorFile:
    spelled = _version_2_features()

    def respelled(model: CostModel) -> CostModel:
        coefficients = {spelled.get(name, name): value for name, value in model.coefficients.items()}
        return msgspec.structs.replace(model, coefficients=coefficients)

    kinds = {key: respelled(model) for key, model in stored.kinds.items()}
    return msgspec.structs.replace(stored, version=FORMAT_VERSION, kinds=kinds)


def check_predictor_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """`-o model.tflite` is an easy slip, and the model would be lost."""
    check_output(path, inputs)
    if os.path.exists(path) and not os.fspath(path).endswith(SUFFIX) and os.path.getsize(path):
        with open(path, "rb") as file:
            if b'"edgemeter.predictor"' not in file.read(200):
                raise UsageError(path, "this file exists and is not a predictor", "Choose another name")


def write_predictor(path: StrPath, stored: PredictorFile) -> None:
    try:
        _parsed(path, text := encode_json(stored))
    except EdgemeterError as error:
        raise EdgemeterError(path, f"the fit would not load, since {error.cause}", "Check the timings given") from error
    write_atomic(path, f"{text}\n".encode())


def _trees_hold(stored: PredictorFile) -> bool:
    if len(stored.tree_nodes) % TREE_NODE.itemsize:
        return False
    nodes = np.frombuffer(stored.tree_nodes, TREE_NODE)
    child = nodes["child"].astype(np.int64)
    leaf = nodes["child"] == np.arange(nodes.size)
    roots = [root for kind in stored.kinds.values() for root in kind.trees]
    if not (all(0 <= root < nodes.size for root in roots) and np.all(leaf | (child + 1 < nodes.size))):
        return False
    splits = np.array(roots, np.int64)
    for _ in range(stored.tree_depth):  # every path must reach a leaf
        splits = splits[~leaf[splits]]
        reached = np.zeros(nodes.size, bool)
        reached[child[splits]] = reached[child[splits] + 1] = True
        splits = np.flatnonzero(reached)
    return (
        bool(np.all(leaf[splits]))
        and bool(np.all(nodes["feature"] < len(stored.tree_features)))
        and bool(np.all(np.abs(nodes["number"]) < np.where(leaf, 10, math.inf)))
    )
