"""A PyTorch module in memory to a Graph, by way of `torch.export`."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.torch.modules import Built, arguments_of, for_inference
from edgemeter.formats.torch.reader import read_program
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, brief


class Exported(NamedTuple):
    program: Any
    notes: list[str]


def read_module(name: str, model: Any, shapes: InputShapes) -> Graph:
    """`model` is a module, a TorchModel or an exported program. A module is left as it came."""
    torch = need("torch", name)
    program, notes = export_module(name, model, shapes)
    saved = io.BytesIO()
    with quietly():
        torch.export.save(program, saved)
    with zipfile.ZipFile(saved) as archive:
        member = next(each for each in archive.namelist() if each.endswith("models/model.json"))
        graph = read_program(name, archive.read(member), shapes if program is model else {})
    graph.notes += notes
    return graph


def export_module(name: str, model: Any, shapes: InputShapes) -> Exported:
    torch = need("torch", name)
    if isinstance(model, torch.export.ExportedProgram):
        return Exported(model, [])
    module, positional, named = arguments_of(name, model, shapes)
    notes = list(model.notes) if isinstance(model, Built) else []
    try:
        with _evaluating(module), quietly():
            return Exported(torch.export.export(for_inference(name, module, notes), positional, named), notes)
    except EdgemeterError:
        raise
    except Exception as error:  # the module's own code can raise anything
        cause = f"torch.export failed on these inputs ({brief(error, 160)})"
        fix = (
            "Check their sizes"
            if isinstance(model, Built)
            else "Check their shapes and types, or give edgemeter.TorchModel examples"
        )
        raise EdgemeterError(name, cause, fix) from error


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for each, training in modes:
            each.training = training
