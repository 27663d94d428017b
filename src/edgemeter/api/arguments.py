"""The arguments that several public functions share. Each is None by default."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from edgemeter.formats.input_shapes import InputShapes, Reading, with_dims
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath

OnProgress = Callable[[float], None]
OnError = Callable[[EdgemeterError], None]


class ModelArguments(TypedDict, total=False):
    input_shapes: InputShapes | None
    dims: Mapping[str, int] | None
    signature: str | None


class SetupArguments(TypedDict, total=False):
    runtime: str | None
    delegate: str | None
    cpus: str | Iterable[int] | None
    binary: StrPath | None
    frequency: str | int | None


class RunArguments(ModelArguments, SetupArguments, total=False):
    pass


def reading_of(given: ModelArguments) -> Reading:
    return Reading(with_dims(given.get("input_shapes"), given.get("dims")), given.get("signature"))


def setup_of(given: SetupArguments, **more: object) -> dict[str, Any]:
    """Fields of a Request: those of these arguments, and of `more`, that are not None."""
    chosen = {name: value for name, value in given.items() if name in SetupArguments.__annotations__}
    return {name: value for name, value in (chosen | more).items() if value is not None}
