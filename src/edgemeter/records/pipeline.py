"""A job of several models, as a caller states it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from edgemeter.records.errors import UsageError, brief

MAX_STEPS, MAX_CALLS = 64, 1 << 20


class Step(NamedTuple):
    """One model of a pipeline, with what holds for it alone.

    `unit` is `cpu`, `gpu` or `npu` with `on`, or a predictor's name. When it is measured, `unit` is a delegate.
    """

    model: Any
    calls: int = 1
    dims: Mapping[str, int] | None = None
    input_shapes: Mapping[str, Sequence[int]] | None = None
    inputs: Any = None
    unit: str | None = None


def steps_of(models: Any, calls: Sequence[int] | None) -> list[Step]:
    is_one = isinstance(models, str | bytes | os.PathLike | Mapping | Step) or not isinstance(models, list | tuple)
    steps = [each if isinstance(each, Step) else Step(each) for each in ([models] if is_one else models)]
    if not 0 < len(steps) <= MAX_STEPS:
        raise UsageError("--pipeline", f"it has {len(steps)} models", f"Give 1 to {MAX_STEPS}")
    if calls is not None:
        if len(calls := list(calls)) != len(steps):
            raise UsageError("--calls", f"it has {len(calls)} counts for {len(steps)} models", "Give one for each")
        steps = [step._replace(calls=count) for step, count in zip(steps, calls, strict=True)]
    for step in steps:
        if not (hasattr(step.calls, "__index__") and 0 < step.calls <= MAX_CALLS):
            raise UsageError("--calls", f"{brief(repr(step.calls), 20)} is not a count of calls", "Give 1 or more")
    return [step._replace(calls=int(step.calls)) for step in steps]


def check_no_calls(calls: object) -> None:
    if calls is not None:
        raise UsageError("--calls", "it counts the calls of a pipeline's steps", "Give --pipeline too")


def check_unswept(is_sweep: bool) -> None:
    if is_sweep:
        raise UsageError("--pipeline", "it is not swept", "Give one size for each --dim, and one count of --threads")


def distinct_names(names: Iterable[str]) -> list[str]:
    """A model that is in two steps has its place after its name."""
    listed = list(names)
    return [f"{name} ({place})" if listed.count(name) > 1 else name for place, name in enumerate(listed, 1)]


def take_own(flag: str, given: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Takes out of `given` what is named for one step, as in `2:side`. Returns that for each step."""
    own: list[dict[str, Any]] = [{} for _ in range(count)]
    for key in list(given):
        if named := re.fullmatch(r"([0-9]{1,3}):(.*)", key, re.DOTALL):
            if not 0 < int(named[1]) <= count:
                raise UsageError(flag, f"there is no step {named[1]}", f"Count them from 1 to {count}")
            own[int(named[1]) - 1][named[2]] = given.pop(key)
    return own
