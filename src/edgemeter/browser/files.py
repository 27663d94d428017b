"""The files that a user gives the page. They stay in the browser's own memory."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edgemeter.formats.format import HEAD_BYTES, ReadOptions
from edgemeter.formats.language import GGUF
from edgemeter.formats.language.reader import read_gguf
from edgemeter.formats.reading import reading
from edgemeter.formats.recognising import check_size, recognise
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError
from edgemeter.runtimes.loading import Model

MAX_BYTES = 1 << 30  # of a file that is read whole. A browser's Python has 4 GB in all
HEADER_BYTES = 64 << 20  # of a GGUF file

_WEIGHTS = re.compile(r"\.(bin|data|onnx_data|ptd)$", re.IGNORECASE)
_CONFIG = re.compile(rb'"(model_type|architectures)"\s*:')


class Given(NamedTuple):
    name: str
    size: int
    start: Callable[[int], bytes]  # reads that many of its first bytes


@dataclass(eq=False)
class Opened:
    name: str  # as a command would name it
    model: Model
    folder: Path


def models_among(files: Sequence[Given]) -> tuple[list[Given], list[Given]]:
    """Those that are models, and those that only hold a model's weights."""
    weights = [each for each in files if _WEIGHTS.search(each.name)]
    return ([each for each in files if each not in weights], weights) if len(weights) < len(files) else (weights, [])


def opened(given: Given, weights: Sequence[Given], folder: Path) -> Opened:
    """A model's name is relative to `folder`, which becomes the working one."""
    folder.mkdir(parents=True)
    os.chdir(folder)
    name = _plain(given.name)
    head = given.start(HEAD_BYTES)
    if GGUF.marks(head):
        return Opened(name, _by_header(name, given), folder)
    if given.size > MAX_BYTES:
        check_size(name, recognise(name, head), given.size)
        cause = f"larger than the page's limit of {MAX_BYTES >> 30} GB"
        raise EdgemeterError(name, cause, "Give it to `edgemeter predict`")
    for each in (given, *(each for each in weights if each.size <= MAX_BYTES)):
        Path(_plain(each.name)).write_bytes(each.start(each.size))
    if name.lower().endswith("config.json") or (name.lower().endswith(".json") and _CONFIG.search(head)):
        name = f"hf:{name}"
    return Opened(name, name, folder)


def _plain(name: str) -> str:
    """A name that is neither a path, an option nor the name of a model in a library."""
    name = re.sub(r"[/\0\ud800-\udfff]", "_", name)[-200:]
    return f"./{name}" if re.match(r"-|~|\w+:", name) else name if name.strip(".") else "model"


def _by_header(name: str, given: Given) -> Graph:
    with reading(name, GGUF):
        graph = read_gguf(name, given.start(HEADER_BYTES), ReadOptions({}), given.size)
    graph.path = name
    return graph
