"""A PyTorch model to ONNX, with PyTorch's exporter."""

from pathlib import PurePosixPath
from typing import Any

import numpy as np

from edgemeter.formats.archives import torch_programs, zip_names
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.torch.export import export_module
from edgemeter.prepare.checking import Reference, Sample, is_repeated, take_reference
from edgemeter.prepare.sources import Source
from edgemeter.prepare.torch_programs import load_program
from edgemeter.records.errors import EdgemeterError, RunError, brief, some


def program_of(source: Source, shapes: InputShapes, signature: str | None) -> Any:
    if source.held is None:
        names = [PurePosixPath(member).stem for member in torch_programs(zip_names(source.path))]
        if len(names) > 1:
            others = some([name for name in names if name != (signature or "model")])
            source.warnings.append(f"the program {others} was left out; write a file for each with --signature")
        return load_program(source.path, signature)
    return export_module(source.name, source.held, shapes)


def to_onnx(source: Source, program: Any) -> Any:
    """The weights are inside the model, and only the program's own inputs are its inputs."""
    torch = need("torch", source.name)
    need("onnxscript", source.name)
    try:
        with quietly():
            return torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    except Exception as error:  # the exporter has types of its own
        cause = f"PyTorch's exporter failed ({brief(error.__cause__ or error, 200)})"
        raise EdgemeterError(source.name, cause, "Replace the op that it names") from error


def reference_of(source: Source, program: Any, outputs: list[str], samples: list[Sample]) -> Reference:
    """`samples` hold the program's tensors; its other arguments were fixed by the export."""
    torch = need("torch", source.name)
    arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    trees = need("torch.utils._pytree", source.name)

    def run(sample: Sample) -> Sample:
        tensors = (torch.from_numpy(np.array(each)) for each in sample)
        flat = [each.value if hasattr(each, "value") else next(tensors) for each in arguments]
        try:
            with quietly(), torch.no_grad():
                positional, named = trees.tree_unflatten(flat, program.call_spec.in_spec)
                results = trees.tree_leaves(program.module()(*positional, **named))
        except Exception as error:
            raise RunError(source.name, f"PyTorch: {brief(error, 200)}", "Check the inputs") from error
        return [np.asarray(each) for each in results if each is not None]

    buffers = {name: (buffer, buffer.clone()) for name, buffer in program.named_buffers()}
    reference = take_reference(source.name, outputs, samples, run)
    changed = [name for name, (now, was) in buffers.items() if not torch.allclose(now, was, 0, 0, equal_nan=True)]
    has_state = changed and not reference.obstacle and not is_repeated(reference, run)
    with torch.no_grad():
        for now, was in buffers.values():  # they may be those of the caller's own module
            now.copy_(was)
    if has_state:
        cause = f"its outputs depend on buffers that it updates ({some(changed, 3)}), and an ONNX file keeps no state"
        raise EdgemeterError(source.name, cause, "Export it with that state as inputs and outputs")
    return reference
