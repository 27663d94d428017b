"""A PyTorch model to ONNX with PyTorch's exporter, to TFLite with litert-torch, or by its target's own exporter."""

from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from typing import Any

import numpy as np

from edgemeter.formats.archives import zip_names
from edgemeter.formats.extras import need, quietly
from edgemeter.formats.format import Format
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.tflite import TFLITE
from edgemeter.formats.torch import PYTORCH
from edgemeter.formats.torch.export import export_module, read_module
from edgemeter.formats.torch.modules import TorchModel
from edgemeter.prepare.checking import MAX_CHECKED, Reference, Sample, is_repeated, take_reference
from edgemeter.prepare.converting import Choices, Converted, read_result
from edgemeter.prepare.onnx.files import serialized
from edgemeter.prepare.running import check_file, slots_of
from edgemeter.prepare.samples import Slot, gather
from edgemeter.prepare.sources import Source
from edgemeter.prepare.tflite.files import load_tflite, packed
from edgemeter.prepare.torch.programs import load_program
from edgemeter.records.errors import EdgemeterError, RunError, brief, some


def convert(source: Source, target: Format, choices: Choices, tolerance: float, static: bool) -> Converted:

    program = program_of(source, choices.feeding.shapes, choices.signature)
    shapes = {key: tuple(shape) for key, shape in choices.feeding.shapes.items()}
    if target.write_program:
        data = resolve_name(target.write_program)(source.name, _fixed(source, program, shapes))
        graph = read_result(source, target.name, data, {})
    elif target is not TFLITE:
        graph = read_result(source, target.name, serialized(source.name, to_onnx(source, program)), shapes)
    else:
        graph = read_result(source, target.name, to_tflite(source, program, shapes), {})
    slots = with_examples(source, program, slots_of(graph))
    if target.write_program:  # its inputs have no names
        slots = [slot._replace(name=name) for slot, name in zip(slots, _traced(program), strict=True)]
    samples = gather(source.name, slots, choices.feeding, source.notes, most=MAX_CHECKED)
    reference = reference_of(source, program, [tensor.name for tensor in graph.outputs], samples)
    return Converted(graph, check_file(reference, graph, tolerance, source.warnings))


def program_of(source: Source, shapes: InputShapes, signature: str | None) -> Any:
    if source.held is None:
        names = [PurePosixPath(member).stem for member in PYTORCH.marked_among(zip_names(source.path))]
        if len(names) > 1:
            others = some([name for name in names if name != (signature or "model")])
            source.warnings.append(f"the program {others} was left out; write a file for each with --signature")
        return load_program(source.path, signature)
    program, notes = export_module(source.name, source.held, shapes)
    source.notes += notes
    return program


def _arguments(program: Any) -> list[Any]:
    return [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]


def _traced(program: Any) -> dict[str, Any]:
    """What stood for each input tensor in the trace."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    return {each.name: values[each.name] for each in _arguments(program) if not hasattr(each, "value")}


def _in_order(arguments: list[Any], given: tuple[Any, ...]) -> list[Any]:
    """The tensors, with the values that the export fixed in their places between them."""
    tensors = iter(given)
    return [argument.value if hasattr(argument, "value") else next(tensors) for argument in arguments]


def _runner(source: Source, program: Any) -> Callable[..., list[Any]]:
    """It takes the program's tensors and gives its results. Its other arguments were fixed by the export."""
    trees = need("torch.utils._pytree", source.name)
    arguments = _arguments(program)
    module = program.module()

    def run(*given: Any) -> list[Any]:
        positional, named = trees.tree_unflatten(_in_order(arguments, given), program.call_spec.in_spec)
        return [each for each in trees.tree_leaves(module(*positional, **named)) if each is not None]

    return run


def _flat(torch: Any, program: Any) -> Any:
    """A module of the program's tensors alone. Its ops keep the names of the user's modules when it is traced again."""
    arguments = _arguments(program)

    def forward(self: Any, *given: Any) -> tuple[Any, ...]:
        with torch.fx.traceback.preserve_node_meta():
            results = torch.fx.Interpreter(self.inner).run(*_in_order(arguments, given), enable_io_processing=False)
        return tuple(result for result in results if result is not None)

    module = type("Flat", (torch.nn.Module,), {"forward": forward})().eval()
    module.inner = program.module()
    return module


def with_examples(source: Source, program: Any, slots: list[Slot]) -> list[Slot]:
    """The user's own example stands for an input that is not float, since it may have a meaning that noise lacks."""
    if type(source.held) is not TorchModel or source.held.example_inputs is None:
        return slots
    leaves = need("torch.utils._pytree", source.name).tree_leaves(program.example_inputs)
    examples = [each for each in leaves if hasattr(each, "shape")]
    return [
        slot if "float" in slot.dtype else slot._replace(draw=partial(_always, np.asarray(example, slot.dtype)))
        for slot, example in zip(slots, examples, strict=True)
    ]


def _always(example: Any, *_: object) -> Any:
    return example


def _has_free_sizes(program: Any) -> bool:
    return not all(isinstance(size, int) for each in _traced(program).values() for size in each.shape)


def _ones(source: Source, program: Any, shapes: InputShapes) -> tuple[Any, ...]:
    """A tensor for each of the program's, with any free dimensions at their sizes in `shapes`."""
    torch = need("torch", source.name)
    traced = _traced(program)
    sizes = {name: tuple(each.shape) for name, each in traced.items()}
    if _has_free_sizes(program):
        sizes = {tensor.name: tensor.dims for tensor in read_module(source.name, program, shapes).inputs}
    return tuple(torch.ones(sizes[name], dtype=each.dtype) for name, each in traced.items())


def _fixed(source: Source, program: Any, shapes: InputShapes) -> Any:
    """The program with only tensors for inputs, each of one shape."""
    if len(_traced(program)) == len(_arguments(program)) and not _has_free_sizes(program):
        return program
    torch = need("torch", source.name)
    with quietly():
        return torch.export.export(_flat(torch, program), _ones(source, program, shapes))


def to_tflite(source: Source, program: Any, shapes: InputShapes) -> bytes:
    """With the program's own names for its inputs. Integers of 64 bits become those of 32, which devices support."""
    torch = need("torch", source.name)
    traced = _traced(program)
    converter = need("litert_torch", source.name)
    examples = _ones(source, program, shapes)
    try:
        with quietly():
            converter.convert(_flat(torch, program), examples).export(path := source.scratch("converted.tflite"))
    except Exception as error:  # from PyTorch, JAX or MLIR
        cause = f"litert-torch failed ({brief(error, 200)})"
        raise EdgemeterError(source.name, cause, "Replace the op that it names, or convert to .onnx") from error
    model = load_tflite(Path(path).read_bytes())
    main = model.subgraphs[0]
    (signature,) = model.signatureDefs
    for side, names in (("inputs", list(traced)), ("outputs", [])):
        entries = sorted(getattr(signature, side), key=lambda entry: int(entry.name.rpartition(b"_")[2]))
        setattr(main, side, [entry.tensorIndex for entry in entries])
        for entry, name in zip(entries, names, strict=False):
            entry.name = main.tensors[entry.tensorIndex].name = name.encode()
    return packed(model)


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
    call = _runner(source, program)
    types = [each.dtype for each in _traced(program).values()]

    def run(sample: Sample) -> Sample:
        try:
            with quietly(), torch.no_grad():
                results = call(*(torch.from_numpy(np.array(x)).to(kind) for x, kind in zip(sample, types, strict=True)))
        except Exception as error:
            raise RunError(source.name, f"PyTorch: {brief(error, 200)}", "Check the inputs") from error
        return [np.asarray(result) for result in results]

    buffers = {name: (buffer, buffer.clone()) for name, buffer in program.named_buffers()}
    reference = take_reference(source.name, outputs, samples, run)
    changed = [name for name, (now, was) in buffers.items() if not torch.allclose(now, was, 0, 0, equal_nan=True)]
    has_state = changed and not reference.obstacle and not is_repeated(reference, run)
    with torch.no_grad():
        for now, was in buffers.values():  # they may be those of the caller's own module
            now.copy_(was)
    if has_state:
        cause = (
            f"its outputs depend on buffers that it updates ({some(changed, 3)}), and the new file would keep no state"
        )
        raise EdgemeterError(source.name, cause, "Export it with that state as inputs and outputs")
    return reference
