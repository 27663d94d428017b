"""The graphs of the networks that a table names by library and constructor. Each is built once, with no weights."""

import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import constructors

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.torch.reader import read_program
from edgemeter.records.errors import brief
from edgemeter.records.files import write_atomic

CACHE = Path(__file__).resolve().parents[2] / "build" / "graphs"


class Recipe(NamedTuple):
    library: str
    constructor: str
    arguments: str  # `alpha=0.5`, `num_classes=3` or `reparameterized`
    side: int

    @staticmethod
    def of(row):
        """None for a row whose network is in none of the libraries."""
        if not constructors.is_known(row["library"], row["constructor"]):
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
    module, example = constructors.module_and_input(recipe)
    return torch.export.export(module, (example,))
