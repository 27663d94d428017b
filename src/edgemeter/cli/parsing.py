"""From the text of an option to its value. Each public function is a callback of click's."""

import math
import re
from typing import Any

import click

_DIMS = "edgemeter.dims"


def _put_once(found: dict[str, Any], name: str, value: Any) -> None:
    if found.setdefault(name, value) != value:
        raise click.BadParameter(f"it is given twice{f' for {name}' if name else ''}, with different values")


def to_dims(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> None:
    """They travel with the input shapes, whose option is read after this one."""
    for value in values:
        name, _equals, size = (part.strip() for part in value.rpartition("="))
        if not name or not re.fullmatch("[0-9]{1,9}", size):
            only = "; only `predict` and `measure` take a list" if "," in size else ""
            raise click.BadParameter(f"{value!r} is not NAME=64{only}")
        _put_once(context.meta.setdefault(_DIMS, {}), name, int(size))


def to_dim_lists(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for value in values:
        name, _equals, sizes = (part.strip() for part in value.rpartition("="))
        if not name or not re.fullmatch("[0-9]{1,9}( *, *[0-9]{1,9})*", sizes):
            raise click.BadParameter(f"{value!r} is not NAME=64, or a list such as NAME=16,64")
        _put_once(found, name, tuple(map(int, sizes.split(","))))
    return found


def to_shapes(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> Any:
    from edgemeter.formats.input_shapes import with_dims

    shapes: dict[str, tuple[int, ...]] = {}
    for value in values:
        name, _equals, sizes = value.rpartition("=")
        sizes = sizes.replace(" ", "").strip("[]()").rstrip(",")
        if not re.fullmatch(r"([0-9]{1,10}([,x][0-9]{1,10})*)?", sizes):
            raise click.BadParameter(f"{value!r} is not NAME=1,224,224,3")
        _put_once(shapes, name, tuple(int(size) for size in re.findall("[0-9]+", sizes)))
    return with_dims(shapes, context.meta.get(_DIMS))


def to_lengths(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}([,x][0-9]{1,9})*", value):
        raise click.BadParameter(f"{value!r} is not 224 or 240x320")
    return None if value is None else tuple(map(int, re.split("[,x]", value)))


def to_files(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    files: dict[str, str] = {}
    for name, equals, path in (value.partition("=") for value in values):
        _put_once(files, name if equals else "", path if equals else name)
    return files


def to_named(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """A name that is repeated gives a list."""
    found: dict[str, list[str]] = {}
    for name, equals, text in (value.partition("=") for value in values):
        found.setdefault(name if equals else "", []).append(text if equals else name)
    return {name: texts if len(texts) > 1 else texts[0] for name, texts in found.items()}


def to_costs(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    costs: dict[str, float] = {}
    for value in values:
        name, _equals, cost = value.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9])?(ms)?", cost.strip()):
            raise click.BadParameter(f"{value!r} is not OP=MS, such as MyOp=0.4")
        _put_once(costs, name.lower(), float(cost.strip().removesuffix("ms")))
    return costs


def to_setup(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> Any:
    import msgspec

    from edgemeter.records.setup import Setup

    fields: dict[str, Any] = {}
    keys = Setup.__struct_fields__[: Setup.__struct_fields__.index("clusters")]
    for value in values:
        name, equals, text = value.partition("=")
        if not equals or name not in keys:
            raise click.BadParameter(f"{value!r} is not KEY=VALUE with one of {', '.join(keys)}")
        _put_once(fields, name, text.split(",") if name == "cpus" else text)
    try:
        return msgspec.convert(fields, Setup, strict=False)
    except msgspec.ValidationError as error:
        raise click.BadParameter("threads and frequency_khz take a whole number, and cpus a list like 4,5,6") from error


def to_finite(context: click.Context, _: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a number")
    return value


def to_counts(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", value.replace(" ", "")):
        raise click.BadParameter(f"{value!r} is not a number, or a list such as 1,2,4")
    return None if value is None else tuple(dict.fromkeys(map(int, value.replace(" ", "").split(","))))


def to_calls(context: click.Context, _: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", value.replace(" ", "")):
        raise click.BadParameter(f"{value!r} is not a list of whole numbers, such as 1,2")
    return None if value is None else tuple(map(int, value.replace(" ", "").split(",")))


def to_units(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    units: dict[str, str] = {}
    for value in values:
        if not (found := re.fullmatch(r"([0-9]{1,3}:)(.+)", value)):
            raise click.BadParameter(f"{value!r} is not STEP:UNIT, such as 2:npu")
        _put_once(units, *found.groups())
    return units
