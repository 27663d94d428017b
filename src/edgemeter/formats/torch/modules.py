"""A PyTorch module with the inputs that it is traced on."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from edgemeter.formats.extras import need, quietly
from edgemeter.formats.input_shapes import InputShapes, Shapes, dims_of, resolve_inputs
from edgemeter.records.errors import EdgemeterError

Weights = Literal["none", "random", "pretrained"]
Declared = dict[str, list[int | str]]

USE_RANDOM = "Give --random-weights, if it is only the speed that matters"
_INTEGERS = re.compile("(^|_)(ids|tokens?|indices|attention_mask)$")
_MERGES = ("reparameterize", "fuse", "switch_to_deploy")  # as timm's layers call it


@dataclass(frozen=True, slots=True)
class TorchModel:
    """A module, with examples of its inputs: one tensor, a tuple of arguments, or a dict of them by name."""

    module: Any = field(repr=False)
    example_inputs: Any = field(default=None, repr=False)
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Built(TorchModel):
    """One that was built from a name, with what its library says of its inputs."""

    notes: tuple[str, ...] = ()
    pixels: str | None = None
    tokenize: Callable[[str], Mapping[str, Any]] | None = None


def name_of(model: Any) -> str:
    """A library's own name for the architecture, where it has one: MobileNetV4 is of the class MobileNetV3."""
    if isinstance(model, TorchModel):
        return model.name or name_of(model.module)
    if hasattr(model, "graph_signature"):
        stacks = (node.meta.get("nn_module_stack") for node in model.graph.nodes)
        _, outermost = next(iter(next(filter(None, stacks), {}).values()), ("", "ExportedProgram"))
        return str(getattr(outermost, "__name__", outermost)).rpartition(".")[2]
    own = getattr(model, "pretrained_cfg", None)
    listed = own.get("architecture") if isinstance(own, dict) else getattr(model, "name_or_path", None)
    return listed if listed and isinstance(listed, str) else type(model).__name__


def arguments_of(name: str, model: Any, shapes: InputShapes) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The module, and its arguments by position and by name."""
    torch, examples = (
        need("torch", name),
        getattr(model, "example_inputs", None) if isinstance(model, TorchModel) else None,
    )
    module = model.module if isinstance(model, TorchModel) else model
    if not isinstance(module, torch.nn.Module):
        raise EdgemeterError(name, "it is no torch.nn.Module", "Give TorchModel the module first, and then its inputs")
    if examples is not None:
        if shapes and not isinstance(model, Built):
            raise EdgemeterError(name, "it has both example inputs and shapes", "Give only the examples")
        trees = need("torch.utils._pytree", name)
        examples = trees.tree_map(lambda x: torch.from_numpy(x) if type(x).__name__ == "ndarray" else x, examples)
        if isinstance(examples, Mapping):
            return module, (), dict(examples)
        return module, tuple(examples) if isinstance(examples, Sequence) else (examples,), {}
    parameters = [
        each for each in inspect.signature(module.forward).parameters.values() if each.kind is not each.VAR_KEYWORD
    ]
    names = [each.name for each in parameters if each.name in shapes or each.default is each.empty]
    names = names or [parameter.name for parameter in parameters[:1]]
    if not shapes:
        fix = f"Give edgemeter.TorchModel(module, example_inputs), or input_shapes={{{(*names, '')[0]!r}: SHAPE}}"
        raise EdgemeterError(name, "a module does not state the shapes of its inputs", fix)
    sizes = resolve_inputs(name, dict.fromkeys(names), shapes, [], resizable=False)
    like = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(()))
    types = {key: torch.int64 if _INTEGERS.search(key) else like.dtype for key in names}
    inputs = {key: torch.ones(sizes[key], dtype=types[key], device=like.device) for key in names}
    is_in_order = names == [parameter.name for parameter in parameters[: len(names)]]
    return (module, tuple(inputs.values()), {}) if is_in_order else (module, (), inputs)


def for_inference(name: str, module: Any, notes: list[str]) -> Any:
    """A copy with the parallel branches of timm's RepVGG, MobileOne and their kin merged. Or else the module itself."""
    mergeable = [each for each in module.modules() if any(hasattr(type(each), method) for method in _MERGES)]
    if not mergeable or not all(type(each).__module__.startswith("timm.") for each in mergeable):
        return module
    with quietly(), next(module.parameters()).device:  # it makes new layers
        merged = need("timm.utils", name).reparameterize_model(module)
    if len(list(merged.modules())) < len(list(module.modules())):
        notes.append("its training branches were merged, as timm.utils.reparameterize_model does for inference")
    return merged


def example_inputs(
    name: str, declared: Declared, shapes: InputShapes, usual: Mapping[str, int]
) -> tuple[dict[str, Any], list[str]]:
    """Examples of the inputs, and notes. A dimension that is not given has its usual size."""
    torch, notes = need("torch", name), list[str]()
    used = {size for dims in declared.values() for size in dims}
    defaults = {key: size for key, size in {"batch": 1, **usual}.items() if key in used and not len(shapes)}
    given = (type(shapes) if isinstance(shapes, Shapes) else Shapes)(dict(shapes), defaults | dict(dims_of(shapes)))
    if "sequence" in defaults and "sequence" not in dims_of(shapes):
        notes.append(f"the sequence length is {defaults['sequence']}; set another with --dim sequence=N")
    sizes = resolve_inputs(name, declared, given, notes, resizable=False)
    if any(0 in size for size in sizes.values()):
        raise EdgemeterError(name, "one of its inputs would be empty", "Give sizes of 1 or more")
    types = {key: torch.int64 if key.endswith(("ids", "mask")) else torch.float32 for key in declared}
    return {key: torch.ones(sizes[key], dtype=types[key]) for key in declared}, notes


def pixel_scaling(mean: Any, deviation: Any) -> str | None:
    return "/".join(",".join(map(str, each)) for each in (mean, deviation)) if mean and deviation else None
