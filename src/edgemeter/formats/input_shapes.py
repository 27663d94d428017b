"""Fixing the free dimensions of a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edgemeter.graph.attrs import Recurrent
from edgemeter.graph.model import Graph, Shape, checked_shape
from edgemeter.graph.ops import Op
from edgemeter.records.errors import EdgemeterError, UsageError, some

InputShapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int]
Arrays = Mapping[str, Any]  # by the input's name, or under "" for a model with one input
Known = Mapping[str, tuple[Shape, str]]  # the shapes and types that a runtime reported, by tensor
Declared = Sequence[int | str] | None  # a string is a free dimension: its name, or "" when it has none

# Dimensions that stand for a decoder's, whatever it calls them.
TOKENS, PAST, ENCODED = "(tokens)", "(past)", "(encoded)"
_SPECTROGRAM = 1, 80, 3000  # Whisper's, where an export leaves it free


class FreeDimensions(EdgemeterError):
    """A model that needs sizes: for the inputs in `shapes`, as in `1,N,3`, or else for these named `dims`, if any."""

    dims: Sequence[str] = ()
    shapes: Mapping[str, str] = {}


class Shapes(dict[str, Sequence[int]]):
    """Shapes by the input's name, and in `dims` sizes by the dimension's name, which hold in every input.

    `arrays` has real values of some inputs. They fix those inputs' free dimensions, and any sizes that follow values.
    """

    def __init__(
        self, shapes: InputShapes | None = None, dims: Dims | None = None, arrays: Arrays | None = None
    ) -> None:
        super().__init__(shapes or {})
        self.dims: dict[str, int] = {**dims_of(shapes), **(dims or {})}
        self.arrays: dict[str, Any] = {**arrays_of(shapes), **(arrays or {})}

    def __bool__(self) -> bool:
        return bool(len(self) or self.dims or self.arrays)


class SharedShapes(Shapes):
    """Given for several models at once: each takes the names that it has, and notes the rest."""


def dims_of(shapes: InputShapes | None) -> Dims:
    return shapes.dims if isinstance(shapes, Shapes) else {}


def arrays_of(shapes: InputShapes | None) -> Arrays:
    return shapes.arrays if isinstance(shapes, Shapes) else {}


def with_arrays(shapes: InputShapes | None, arrays: Arrays) -> InputShapes | None:
    return _class_of(shapes)(shapes, None, arrays) if arrays else shapes


def dims_given(shapes: InputShapes | None) -> dict[str, int]:
    """Those that the user named."""
    return {name: size for name, size in dims_of(shapes).items() if name not in (TOKENS, PAST, ENCODED)}


def with_dims(shapes: InputShapes | None, dims: Dims | None) -> InputShapes | None:
    """The arguments `input_shapes` and `dims`, as the one value that readers take."""
    for name, size in (dims or {}).items():
        if not isinstance(name, str) or not 0 <= size < 1 << 31:
            raise UsageError("--dim", f"{name}={size} is not a dimension's size", "Give a whole number, 0 or more")
    if not dims:
        return shapes
    return _class_of(shapes)(shapes, {name: int(size) for name, size in dims.items()})


def renamed(shapes: InputShapes, names: Mapping[str, str]) -> Shapes:
    """With the inputs that `names` has under their other names."""
    return _class_of(shapes)({names.get(name, name): shape for name, shape in shapes.items()}, dims_of(shapes))


def _class_of(shapes: InputShapes | None) -> type[Shapes]:
    """A copy of shared shapes is shared too."""
    return type(shapes) if isinstance(shapes, Shapes) else Shapes


def declared_dims(dims: Sequence[int | None] | None) -> Declared:
    """From sizes that are None or negative where they are free, and have no names."""
    sizes: list[int | str] = ["" if size is None or size < 0 else size for size in dims or ()]
    if sizes == [""]:
        return ["batch"]
    if sizes[:2] == ["", ""] and sizes[2:] in ([1], [3], [4]):  # one image, with no batch
        return ["height", "width", sizes[2]]
    return None if dims is None else sizes


def resolve_inputs(
    path: str, declared: Mapping[str, Declared], given: InputShapes, notes: list[str], *, resizable: bool
) -> dict[str, Shape]:
    """Each input's shape. A named dimension that is given for one input holds for all that share it."""
    if arrays_of(given):
        given = _of_arrays(declared, given)
    if TOKENS in dims_of(given):
        given = _of_decoder(declared, given)
    batches = {dims[0] for dims in declared.values() if dims and len(dims) > 1} - {"", "?"}
    wanted, is_shared = dims_of(given), isinstance(given, SharedShapes)
    if wanted and (others := _unknown_dims(path, declared, batches, wanted, is_shared)):
        notes.append(f"it has no dimension called {some(others)}")
    if is_shared and (others := [name for name in given if name and name not in declared]):
        notes.append(f"it has no input called {some(others)}")
        given = {name: shape for name, shape in given.items() if name not in others}
    fixed, bound = _checked(path, declared, given, resizable), dict(wanted)
    for name, shape in fixed.items():
        for dim, size in zip(declared[name] or (), shape, strict=False):
            is_named = isinstance(dim, str) and dim not in ("", "?")
            if is_named and bound.setdefault(str(dim), size) != size and dim in wanted:
                cause = f"{dim} is given as {bound[str(dim)]}, and as {size} in the shape of {name}"
                raise UsageError("--dim", cause, "Give it one size")

    shapes: dict[str, Shape] = dict(fixed)
    assumed, asked, unbound = [], [], list[str]()
    templates: dict[str, str] = {}
    for name, dims in declared.items():
        if name in fixed:
            continue
        if dims is None:
            asked.append(f"{name} (rank unknown)")
            templates[name] = "N,N (any number of them; none for a scalar)"
            continue
        sizes = [_size(dim, bound) if isinstance(dim, str) else dim for dim in dims]
        for axis, dim in enumerate(sizes):
            if isinstance(dim, str) and _is_batch(dim, axis == 0 and len(sizes) > 1, dim in batches):
                sizes[axis] = wanted.get("batch", 1)
                if "batch" not in wanted:
                    assumed.append(name)
        if free := [f"{d or 'unnamed'} at axis {axis}" for axis, d in enumerate(sizes) if isinstance(d, str)]:
            asked.append(f"{name} ({', '.join(free)})")
            templates[name] = ",".join("N" if isinstance(d, str) else str(d) for d in sizes)
            unbound += (term for dim in sizes if isinstance(dim, str) for term in _terms(dim) if term not in bound)
        else:
            shapes[name] = checked_shape(sizes)
    if asked:
        fix = f"Give each N in {some([f'--input-shape {name}={own}' for name, own in templates.items()], 3)}"
        has_names = None not in declared.values() and all(re.fullmatch(r"[\w.]+", name) for name in unbound)
        names = list(dict.fromkeys(unbound)) if has_names else []
        fix += ", or in " + " ".join(f"--dim {name}=N" for name in names) if names else ""
        error = FreeDimensions(path, f"no size is set for some dimensions of {some(asked)}", fix)
        error.dims, error.shapes = names, templates
        raise error
    if assumed:
        notes.append(f"no batch size is set for {some(list(dict.fromkeys(assumed)))}, so 1 is used")
    return shapes


def _of_arrays(declared: Mapping[str, Declared], given: InputShapes) -> Shapes:
    """An array's shape is that of its input, where that has a free dimension and was given none."""
    found = _class_of(given)(given)
    for key, array in arrays_of(given).items():
        name = key or next(iter(declared), "")
        dims = declared.get(name, ())
        is_free = dims is None or (len(dims) == array.ndim and str in map(type, dims))
        is_stated = name in given or "" in given or not dims_of(given).keys().isdisjoint(dims or ())
        if is_free and not is_stated:
            found[name] = array.shape
    return found


def _of_decoder(declared: Mapping[str, Declared], given: InputShapes) -> Shapes:
    """A decoder's inputs are told by their names: the cache, the mask over it and the new tokens, and those tokens."""
    dims, shapes = dict(dims_of(given)), dict(given)
    tokens, past, encoded = dims.pop(TOKENS), dims.pop(PAST), dims.pop(ENCODED, 0)
    for name, sizes in declared.items():
        if sizes and len(sizes) > 1 and any(isinstance(size, str) for size in sizes):
            is_cache = len(sizes) > 3 and "mask" not in name
            axis = len(sizes) - 2 if is_cache else 1 if len(sizes) < 4 else len(sizes) - 1
            shape = [size if isinstance(size, int) else dims.get(size, 1) for size in sizes]
            if name == "input_features":
                usual = zip(sizes, _SPECTROGRAM, strict=False)
                shape = [size if isinstance(size, int) else dims.get(size, own) for size, own in usual]
            elif isinstance(sizes[axis], str) and encoded and "encoder" in name:
                shape[axis] = encoded
            elif isinstance(sizes[axis], str):
                shape[axis] = past if is_cache else past + tokens if "mask" in name else tokens
            shapes[name] = shape
    return _class_of(given)(shapes, dims)


def _terms(dim: str) -> list[str]:
    """Exporters name a mask's length as a sum, such as `past_sequence_length + sequence_length`."""
    return [term.strip() for term in dim.split("+")]


def _size(dim: str, bound: Dims) -> int | str:
    if dim in bound:
        return bound[dim]
    sizes = [int(term) if term.isascii() and term.isdigit() else bound.get(term, -1) for term in _terms(dim)]
    return sum(sizes) if "+" in dim and min(sizes) >= 0 else dim


def _unknown_dims(
    path: str, declared: Mapping[str, Declared], batches: set[int | str], wanted: Dims, is_shared: bool
) -> list[str]:
    """They are an error unless other models may have them. `batch` stands for any dimension that is taken for one."""
    names: dict[str, None] = {}
    for dims in filter(None, declared.values()):
        for axis, dim in ((axis, dim) for axis, dim in enumerate(dims) if isinstance(dim, str)):
            names |= {name: None for name in (dim, *_terms(dim)) if name not in ("", "?") and not name.isdigit()}
            if _is_batch(dim, axis == 0 and len(dims) > 1, dim in batches):
                names["batch"] = None
    unknown = [name for name in wanted if name not in names]
    if unknown and not is_shared:
        fix = f"Use one of: {some(list(names), 10)}" if names else "It names none, so use --input-shape"
        raise EdgemeterError(path, f"no dimension is called {unknown[0]!r}", fix)
    return unknown


def _is_batch(name: str, leads: bool, leads_elsewhere: bool) -> bool:
    lower = name.lower()
    if "batch" in lower:
        return True
    return (leads or leads_elsewhere) and not re.search("seq|len|time|frame|step|token|height|^t$", lower)


def check_batches(graph: Graph, declared: Mapping[str, Declared], given: InputShapes) -> None:
    """Refuses a free first axis that was taken for a batch, if a recurrent op steps along it."""
    starts = [n for n in graph.nodes if isinstance(n.attrs, Recurrent) and n.attrs.time_major and n.attrs.steps == 1]
    if not starts:
        return
    timed = {node.inputs[0] for node in starts}
    for node in reversed(graph.nodes):  # back through the ops that leave the first axis alone
        if node.op.family in ("unary", "binary", "matmul", "rows") or node.op in (Op.IDENTITY, Op.GATHER):
            timed.update(node.inputs if not timed.isdisjoint(node.outputs) else ())
    stated = {declared_name for name in given if (declared_name := name or next(iter(declared))) in declared}
    bound = {dim for name in stated for dim in declared[name] or () if dim} | set(dims_of(given))
    for tensor in (tensor for tensor in graph.inputs if tensor in timed and tensor.name not in stated):
        first, *rest = declared[tensor.name] or (0,)
        if isinstance(first, str) and "batch" not in first.lower() and first not in bound:
            cause = f"no size is set for the sequence length of {tensor.name} ({first or 'unnamed'} at axis 0)"
            sizes = ",".join("N" if isinstance(dim, str) else str(dim) for dim in (first, *rest))
            error = FreeDimensions(graph.name, cause, f"Give each N in --input-shape {tensor.name}={sizes}")
            error.shapes = {tensor.name: sizes}
            raise error


def _checked(path: str, declared: Mapping[str, Declared], given: InputShapes, resizable: bool) -> dict[str, Shape]:
    fixed: dict[str, Shape] = {}
    for name, sizes in given.items():
        if not name and len(declared) == 1:
            name = next(iter(declared))
        if name not in declared:
            cause = f"no input is called {name!r}" if name else "the shape names no input"
            raise EdgemeterError(path, cause, f"Use --input-shape NAME=... with one of: {some(list(declared), 10)}")
        try:
            shape = checked_shape(int(size) for size in sizes)
        except (ValueError, TypeError) as error:
            raise EdgemeterError(path, f"input {name}: {error}", "Give whole sizes that fit in memory") from error
        if fixed.setdefault(name, shape) != shape:
            raise UsageError("--input-shape", f"input {name} is given two shapes", "Give it one")
        dims = declared[name]
        if dims is None:
            continue
        clash = any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=False))
        if len(dims) != len(shape) or (clash and not resizable):
            wanted = ",".join(str(dim) if isinstance(dim, int) else "N" for dim in dims)
            raise EdgemeterError(
                path,
                f"input {name} cannot take the shape {list(shape)}",
                f"Use --input-shape {name}={wanted}",
            )
    return fixed


class Reading(NamedTuple):
    """Which sizes and which signature of a model are wanted."""

    shapes: InputShapes | None = None
    signature: str | None = None
