"""A PyTorch module in memory to a Graph, by way of `torch.export`."""

import inspect
import io
import sys
import zipfile
from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.input_shapes import InputShapes, resolve_inputs
from edgemeter.formats.torch.reader import read_program
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, brief, some

_VISION_OPS = ("torchvision::nms", "torchvision::qnms")


def read_module(name: str, module: Any, shapes: InputShapes) -> Graph:
    """`module` may also be an exported program. A module is left in the mode that it came in."""
    torch = need("torch", name)
    program = export_module(name, module, shapes)
    saved = io.BytesIO()
    with quietly():
        torch.export.save(program, saved)
    with zipfile.ZipFile(saved) as archive:
        member = next(each for each in archive.namelist() if each.endswith("models/model.json"))
        return read_program(name, archive.read(member), shapes if program is module else {})


def export_module(name: str, module: Any, shapes: InputShapes) -> Any:
    torch = need("torch", name)
    if isinstance(module, torch.export.ExportedProgram):
        return module
    parameters = inspect.signature(module.forward).parameters.values()
    names = [
        each.name
        for each in parameters
        if each.name in shapes or (each.default is each.empty and each.kind is not each.VAR_KEYWORD)
    ]
    if not shapes:
        fix = f"Give input_shapes={{{(*names, '')[0]!r}: (1, 3, 224, 224)}}, or pass what torch.export.export returns"
        raise EdgemeterError(name, "a module does not state the shapes of its inputs", fix)
    sizes = resolve_inputs(name, dict.fromkeys(names), shapes, [], resizable=False)
    like = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(()))
    inputs = tuple(torch.zeros(sizes[key], dtype=like.dtype, device=like.device) for key in names)
    modes = [(each, each.training) for each in module.modules()]
    try:
        with quietly():
            return torch.export.export(module.eval(), inputs)
    except Exception as error:  # the module's own code can raise anything
        cause = f"torch.export failed on float inputs of these shapes ({brief(error, 160)})"
        raise EdgemeterError(name, cause, "Check the shapes, or export it yourself and pass the result") from error
    finally:
        for each, training in modes:
            each.training = training


def read_torchvision(name: str, architecture: str, shape: tuple[int, ...]) -> Graph:
    """One of torchvision's classifiers. Nothing is downloaded."""
    models = vision_models(name)
    if architecture not in (known := models.list_models(module=models)):
        from difflib import get_close_matches

        fix = f"Use one such as {some(get_close_matches(architecture, known) or known)}"
        raise EdgemeterError(name, "torchvision has no classifier of this name", fix)
    options = {"init_weights": False} if architecture in ("googlenet", "inception_v3") else {}
    with quietly():
        module = models.get_model(architecture, weights=None, **options)
    return read_module(name, module, {"": shape})


def vision_models(subject: str) -> Any:
    """A torchvision built for another flavour of PyTorch lacks its detection ops, and no classifier needs them."""
    try:
        return need("torchvision.models", subject)
    except RuntimeError as error:
        if not any(op in str(error) for op in _VISION_OPS):
            raise EdgemeterError(subject, f"torchvision does not load ({brief(error)})", "Reinstall it") from error
    for op in _VISION_OPS:
        need("torch", subject).library.define(op, "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    for loaded in [each for each in sys.modules if each.partition(".")[0] == "torchvision"]:
        del sys.modules[loaded]
    return need("torchvision.models", subject)
