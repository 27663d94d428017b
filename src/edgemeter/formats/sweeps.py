"""Sweeps: lists of sizes for named dimensions, and of thread counts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from edgemeter.formats.input_shapes import InputShapes, with_dims
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, UsageError

MAX_POINTS = 1000

Sizes = int | Iterable[int]


def is_sweep(dims: Mapping[str, Sizes] | None, threads: Sizes | None) -> bool:
    return any(isinstance(each, Iterable) for each in (threads, *(dims or {}).values()))


def listed(flag: str, given: Sizes) -> list[int]:
    values = list(dict.fromkeys(map(int, given))) if isinstance(given, Iterable) else [given]
    if not values:
        raise UsageError(flag, "the list is empty", "Give at least one number")
    return values


def points(shapes: InputShapes | None, dims: Mapping[str, Sizes] | None) -> list[InputShapes]:
    """The shapes at each combination of the sizes. The last dimension changes fastest."""
    lists = {name: listed("--dim", sizes) for name, sizes in (dims or {}).items()}
    if (count := prod(map(len, lists.values()))) > MAX_POINTS:
        raise UsageError("--dim", f"the lists make {count:,} points, and the limit is {MAX_POINTS:,}", "Shorten them")
    return [with_dims(shapes, dict(zip(lists, each, strict=True))) or {} for each in product(*lists.values())]


def at_each(
    model: Any, every: Iterable[InputShapes], load: Callable[[Any, InputShapes], Graph]
) -> Iterator[Graph | EdgemeterError]:
    """A file is parsed once, if its reader can give it other sizes without that."""
    for shapes in every:
        try:
            yield (graph := load(model, shapes))
            model = graph if graph.bind and not graph.origin else model
        except UsageError:
            raise
        except EdgemeterError as error:
            yield error
