"""The inputs that a model is calibrated and checked on: the user's arrays, images and lines, or seeded ones."""

import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgemeter.formats.input_shapes import InputShapes, SharedShapes
from edgemeter.prepare.checking import MAX_CHECKED, Array, Sample
from edgemeter.prepare.images import ENDINGS, read_image
from edgemeter.prepare.sources import Source
from edgemeter.records.errors import EdgemeterError, UsageError, brief, some
from edgemeter.records.files import StrPath, open_input, plain_lines, read_text
from edgemeter.runtimes.inputs import MAX_TENSOR_BYTES, as_array, read_array

MAX_SAMPLES = 500
GENERATED = 3

Data = Any  # a folder or a file; an array of samples, a dict of those by input, or an iterable of either
Dims = tuple[int | None, ...] | None
Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


class Slot(NamedTuple):
    """One input of a model."""

    name: str
    dims: Dims
    dtype: str
    draw: Draw
    aliases: tuple[str, ...] = ()
    pixels: tuple[float, float] | None = None  # black and white, where the model states them
    variety: int = 1  # how many draws it takes to try all that matters


class Guess(NamedTuple):
    """For a generated input: the size of a free dimension other than the batch, and the shape if none is stated."""

    free: int = 1
    unstated: Dims = (None,)


@dataclass(frozen=True, slots=True)
class Feeding:
    """What the user gave. A value in `inputs` is a .npy file, a literal or an array."""

    data: Data | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    shapes: InputShapes = field(default_factory=dict)
    pixels: str | None = None
    tokenize: Callable[[str], Mapping[str, Any]] | None = None  # from a line of text to a value for each input
    not_samples: tuple[StrPath, ...] = ()  # files that may lie among them, such as their labels

    def __post_init__(self) -> None:
        if isinstance(self.data, Iterator):  # it is read more than once
            object.__setattr__(self, "data", list(islice(self.data, MAX_SAMPLES + 1)))

    @property
    def is_generated(self) -> bool:
        return self.data is None and not self.inputs

    def files(self) -> list[StrPath]:
        given = [self.data, *self.inputs.values(), *self.not_samples]
        return [each for each in given if isinstance(each, str | os.PathLike)]


def by_slot(model: str, slots: list[Slot], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, under the slots' own names."""
    names = {alias: slot.name for slot in slots for alias in slot.aliases} | {slot.name: slot.name for slot in slots}
    names |= {"": slots[0].name} if len(slots) == 1 else {}
    for name in () if isinstance(given, SharedShapes) else given.keys() - names.keys():
        cause = f"no input is called {name!r}" if name else "the model has several inputs, and a value names none"
        raise EdgemeterError(model, cause, f"Use NAME=... with one of: {some([slot.name for slot in slots], 10)}")
    for name, times in Counter(names[name] for name in given if name in names).items():
        if times > 1:
            raise UsageError(model, f"input {name} is given {times} times, under different names", "Give it once")
    return {names[name]: value for name, value in given.items() if name in names}


def gather(
    model: str,
    slots: list[Slot],
    feeding: Feeding,
    notes: list[str],
    count: int = GENERATED,
    guess: Guess | None = None,
    most: int = MAX_SAMPLES,
) -> list[Sample]:
    """An input that the user leaves out is generated."""
    shapes, values = by_slot(model, slots, feeding.shapes), by_slot(model, slots, feeding.inputs)
    slots = [slot._replace(dims=tuple(shapes[slot.name])) if slot.name in shapes else slot for slot in slots]
    fixed = {slot.name: value_for(slot, values[slot.name]) for slot in slots if slot.name in values}
    rest = [slot for slot in slots if slot.name not in fixed]
    rows: list[dict[str, Array]] = [{}] * max([1, *(max(count, slot.variety) for slot in rest)])
    if feeding.data is not None:
        is_path = isinstance(feeding.data, str | os.PathLike)
        read = _read_data(Path(feeding.data), rest, feeding, notes) if is_path else _of_arrays(feeding.data, rest)
        rows = list(islice(read, most + (most == MAX_SAMPLES)))
        if not rows:
            fix = "Put .npy files or images in it; for several inputs, .npz files or a folder named for each"
            raise EdgemeterError(feeding.data if is_path else "data", "it holds no samples for this model", fix)
        if len(rows) > MAX_SAMPLES:
            notes.append(f"only the first {MAX_SAMPLES} samples were used")
        if absent := [slot.name for slot in rest if slot.name not in rows[0]]:
            notes.append(f"the data has nothing for {some(absent)}, which was generated")
    random = np.random.default_rng(0)
    return [
        [
            given[slot.name] if slot.name in given else slot.draw(random, _shape(model, slot, guess or Guess()))
            for slot in slots
        ]
        for given in (row | fixed for row in rows[:MAX_SAMPLES])
    ]


def calibration_samples(source: Source, slots: list[Slot], feeding: Feeding) -> list[Sample]:
    if feeding.is_generated:
        source.warnings.append(
            "it was calibrated on random data, which will do for timing only; give real samples with --data"
        )
    return gather(source.name, slots, feeding, source.notes, MAX_CHECKED)


def _shape(model: str, slot: Slot, guess: Guess) -> tuple[int, ...]:
    dims = (guess.unstated or ()) if slot.dims is None else slot.dims
    unbatched = len(dims) == 3 and dims[:2] == (None, None) and dims[2] in (1, 3, 4)
    shape = tuple((guess.free if axis or unbatched else 1) if size is None else size for axis, size in enumerate(dims))
    if min(shape, default=0) < 0 or np.prod(shape, dtype=float) * 4 > MAX_TENSOR_BYTES:
        cause = f"input {slot.name} of shape {list(shape)} is over the {MAX_TENSOR_BYTES >> 30} GB limit"
        raise EdgemeterError(model, cause, "Use a smaller input")
    return shape


def value_for(slot: Slot, value: Any) -> Array:
    """From a .npy file, `@FILE` for a file's bytes, a literal such as `0.5` or `[1, 2]`, a string, or an array."""
    subject = f"input {slot.name}"
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.lower().endswith(".npy")):
        subject, value = os.fspath(value), read_array(value)
    elif isinstance(value, str) and slot.dtype == "string" and value.startswith("@") and os.path.isfile(value[1:]):
        with open_input(value[1:]) as file:
            value = file.read()
    elif slot.dtype != "string" and isinstance(value[0] if isinstance(value, list) and value else value, str):
        import json

        try:
            value = value if isinstance(value, str) else ",".join(value)
            value = json.loads(f"[{value}]" if "," in value and "[" not in value else value.lower())
        except (ValueError, RecursionError):
            raise EdgemeterError(subject, f"{brief(value, 60)!r} is not a number", "Give one, or a .npy file") from None
    try:
        array = np.asarray(value, object if slot.dtype == "string" and not isinstance(value, np.ndarray) else None)
    except ValueError as error:
        raise EdgemeterError(subject, "its rows differ in length", "Give a regular array") from error
    if slot.dims is None:
        array = np.atleast_1d(array) if slot.dtype == "string" else array
    elif array.size == 1 or array.ndim == len(slot.dims) - 1:
        array = array.reshape((1,) * len(slot.dims) if array.size == 1 else (1, *array.shape))
    if not _fits(array.shape, slot.dims):
        raise _misfit(subject, array, slot)
    return _typed(subject, array, slot)


def _fits(shape: tuple[int, ...], dims: Dims) -> bool:
    return dims is None or (len(shape) == len(dims) and all(b in (a, None) for a, b in zip(shape, dims, strict=True)))


def _misfit(subject: StrPath, array: Array, slot: Slot) -> EdgemeterError:
    wanted = ", ".join("N" if size is None else str(size) for size in slot.dims or ())
    cause = f"its shape {list(array.shape)} is not input {slot.name}'s [{wanted}]"
    return EdgemeterError(subject, cause, "Reshape the array")


def _typed(subject: StrPath, array: Array, slot: Slot) -> Array:
    if slot.dtype == "string" and all(isinstance(each, str | bytes) for each in array.flat):
        encoded = [
            each.encode(errors="surrogateescape") if isinstance(each, str) else bytes(each) for each in array.flat
        ]
        return np.array(encoded, object).reshape(array.shape)
    if slot.dtype != "string" and array.dtype.kind in ("biufc" if "complex" in slot.dtype else "biuf"):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(slot.dtype)
        if cast.dtype.kind not in "biu" or np.array_equal(cast, array):
            return cast
    cause = f"its {array.dtype} values do not fit input {slot.name}, which is {slot.dtype}"
    raise EdgemeterError(subject, cause, f"Give {slot.dtype} values")


def _largest(slots: list[Slot]) -> Slot | None:
    """With several inputs, it is the one that samples without a name feed."""
    return max(slots, key=lambda slot: np.prod([size or 64 for size in slot.dims or ()]), default=None)


def _of_arrays(data: Any, slots: list[Slot]) -> Iterator[dict[str, Array]]:
    is_one = isinstance(data, Mapping) or hasattr(data, "shape") or not isinstance(data, Iterable)
    for each in [data] if is_one else data:
        if main := _largest(slots):
            arrays = each if isinstance(each, Mapping) else {main.name: each}
            yield from _by_name("data", {name: as_array("data", array) for name, array in arrays.items()}, slots)


def _read_data(path: Path, slots: list[Slot], feeding: Feeding, notes: list[str]) -> Iterator[dict[str, Array]]:
    if not path.exists():
        raise EdgemeterError(path, "no such folder", "Check --data")
    if own := [slot for slot in slots if len(slots) > 1 and (path / slot.name.replace("/", "_")).is_dir()]:
        columns = [_read_data(path / slot.name.replace("/", "_"), [slot], feeding, notes) for slot in own]
        yield from (
            {name: value for part in parts for name, value in part.items()} for parts in zip(*columns, strict=False)
        )
        return
    main = _largest(slots)
    for file in _files_in(path):
        ending = file.suffix.lower()
        if main is None or any(os.path.samefile(file, each) for each in feeding.not_samples if os.path.exists(each)):
            continue
        if ending == ".npz":
            yield from _read_named(file, slots)
        elif ending == ".npy":
            yield from ({main.name: each} for each in _rows(file, read_array(file), main))
        elif ending == ".txt" and feeding.tokenize:
            for line in filter(str.strip, plain_lines(read_text(file)).split("\n")):
                tokens = feeding.tokenize(line)
                yield from _by_name(
                    file, {each.name: tokens[each.name] for each in slots if each.name in tokens}, slots
                )
        elif main.dtype == "string":
            words = filter(None, plain_lines(read_text(file)).split("\n")) if ending == ".txt" else [f"@{file}"]
            yield from ({main.name: value_for(main, [word] if ending == ".txt" else word)} for word in words)
        elif ending in ENDINGS:
            yield {main.name: read_image(file, main.name, main.dims, main.dtype, feeding.pixels or main.pixels, notes)}


def _files_in(path: Path) -> list[Path]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in files if not file.name.startswith(".") and not file.is_dir()]


def sample_files(path: Path) -> list[Path]:
    """Those that hold arrays or images, in the order that they are read in."""
    return [file for file in _files_in(path) if file.suffix.lower() in (".npy", ".npz", *ENDINGS)]


def _read_named(file: Path, slots: list[Slot]) -> Iterator[dict[str, Array]]:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TENSOR_BYTES:
                raise ValueError(f"it unpacks to over {MAX_TENSOR_BYTES >> 30} GB")
        with np.load(file, allow_pickle=False) as held:
            arrays = {name: np.asarray(held[name]) for name in held}
    except Exception as error:  # the header parser raises many types
        raise EdgemeterError(file, f"not plain arrays ({brief(error)})", "Save them with numpy.savez") from error
    return _by_name(file, arrays, slots)


def _by_name(file: StrPath, arrays: dict[str, Array], slots: list[Slot]) -> Iterator[dict[str, Array]]:
    named = by_slot(str(file), slots, {"": arrays.popitem()[1]} if len(slots) == len(arrays) == 1 else arrays)
    columns = {slot.name: _rows(file, named[slot.name], slot) for slot in slots if slot.name in named}
    yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False))


def _rows(file: StrPath, array: Array, slot: Slot) -> list[Array]:
    """A file holds one sample, with or without its batch, or a stack of them."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise EdgemeterError(file, "it holds NaN or infinite values", "Remove that sample")
    stack = array[: MAX_SAMPLES + 1] if array.ndim else array[None]
    for rows in (array[None], array[None, None], stack[:, None], stack):
        if _fits(rows.shape[1:], slot.dims):
            return [_typed(file, np.asarray(row), slot) for row in rows]
    raise _misfit(file, array, slot)
