"""The predictor file: one JSON document of plain data."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from edgemeter.predictor.features import KNOWN
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.evaluation import Evaluation
from edgemeter.records.files import StrPath, decode_stored, home, read_text, write_atomic
from edgemeter.records.setup import Setup

FORMAT_VERSION = 1
SUFFIX = ".predictor"
TREE_NODE = np.dtype([("feature", "<u2"), ("child", "<u4"), ("number", "<f4")])
MAX_TREE_DEPTH = 16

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


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgemeter.predictor"
    version: int = FORMAT_VERSION
    date: str | None = None
    setup: Setup
    model_format: str  # that the runtime reads
    seconds: float | None = None
    yardstick_ms: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    rules: tuple[Annotated[str, msgspec.Meta(pattern=r"^(?!block:)|^block:[1-9][0-9]{0,2}$")], ...]
    spread: _Spread  # of the logarithm of a whole model's time, beyond its kernels' own
    validation: Evaluation | None = None
    kinds: dict[str, CostModel]
    tree_features: tuple[str, ...] = ()
    tree_depth: Annotated[int, msgspec.Meta(ge=0, le=MAX_TREE_DEPTH)] = 0
    # A split goes to `child` when its feature is at most `number`, else to `child + 1`.
    # A leaf is its own child, and `number` is its value.
    tree_nodes: bytes = b""


def store_folder() -> Path:
    return home() / "predictors"


def stored_paths() -> list[Path]:
    return sorted(store_folder().glob(f"*{SUFFIX}"))


def locate(name_or_path: StrPath) -> Path:
    path = Path(name_or_path)
    stored = {each.stem: each for each in stored_paths()}
    if path.name in stored and len(path.parts) == 1 and not path.is_file():
        return stored[path.name]
    if not path.suffix and len(path.parts) == 1 and not path.exists():
        fix = f"Use a file or one of: {some(list(stored), 10)}" if stored else _REBUILD
        raise EdgemeterError(name_or_path, "no such predictor", fix)
    return path


def read_stored(path: StrPath) -> Stored:
    stored = decode_stored(path, read_text(path), "predictor", FORMAT_VERSION, Stored, _REBUILD)
    used = {name for kind in stored.kinds.values() for name in (*kind.coefficients, *kind.limits)}
    if unknown := sorted(used.union(stored.tree_features) - KNOWN):
        raise EdgemeterError(path, f"it uses features that this release lacks ({some(unknown)})", "Upgrade edgemeter")
    if not any(any(kind.coefficients.values()) for kind in stored.kinds.values()) or not _trees_hold(stored):
        raise EdgemeterError(path, "the predictor's cost models are damaged", _REBUILD)
    return stored


def write_stored(path: StrPath, stored: Stored) -> None:
    write_atomic(path, msgspec.json.encode(stored) + b"\n")


def _trees_hold(stored: Stored) -> bool:
    if len(stored.tree_nodes) % TREE_NODE.itemsize or any(kind.count("/") != 2 for kind in stored.kinds):
        return False
    nodes = np.frombuffer(stored.tree_nodes, TREE_NODE)
    child, leaf = nodes["child"].astype(np.int64), nodes["child"] == np.arange(nodes.size)
    return (
        all(0 <= root < nodes.size for kind in stored.kinds.values() for root in kind.trees)
        and bool(np.all(leaf | (child + 1 < nodes.size)))
        and bool(np.all(nodes["feature"] < len(stored.tree_features)))
        and bool(np.all(np.abs(nodes["number"]) < np.where(leaf, 10, math.inf)))
    )
