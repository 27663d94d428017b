"""Advising on a model, and comparing it with its base."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from edgemeter.api.arguments import OnProgress, RunArguments, reading_of, setup_of
from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.predicting.options import PredictOptions, options_from
from edgemeter.predicting.predictor import Predictor
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step, check_no_calls, steps_of
from edgemeter.records.results.advice import Advice
from edgemeter.records.results.comparison import Comparison
from edgemeter.runtimes.loading import Model


class DecidingArguments(RunArguments, total=False):
    on: str | None
    op_costs: Mapping[str, float] | None
    threads: int | None
    device: str | None
    duration: str | float | None
    timeout: str | float | None
    on_progress: OnProgress | None


def measuring_of(given: DecidingArguments) -> dict[str, Any]:
    return setup_of(given, device=given.get("device"), duration=given.get("duration"), timeout=given.get("timeout"))


def predictor_of(
    model: Model, predictor: Predictor | StrPath | None, options: PredictOptions, given: DecidingArguments
) -> Predictor | StrPath | None:
    """With `on`, that device's best for the model."""
    from edgemeter.jobs.by_device import best_predictor

    return predictor if (on := given.get("on")) is None else best_predictor(model, on, predictor, options)


def advise(
    model: Model,
    predictor: Predictor | StrPath | None = None,
    *,
    max_ms: float | None = None,
    min_fps: float | None = None,
    max_mb: float | None = None,
    output: StrPath | None = None,
    verify: bool = False,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    **arguments: Unpack[DecidingArguments],
) -> Advice:
    """Changes that bring the model's latency within `max_ms` or `min_fps`, and its peak memory within `max_mb`.

    Nothing is claimed about its accuracy. Each is written as a file into the folder `output`, if one is given.
    `verify` measures them on `device`.
    """
    from edgemeter.jobs import advising

    shapes, signature = reading_of(arguments)
    asked: dict[str, Any] = {"max_ms": max_ms, "min_fps": min_fps, "max_mb": max_mb}
    asked |= {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    options = options_from(input_shapes=shapes, signature=signature, op_costs=arguments.get("op_costs"), **asked)
    measuring = measuring_of(arguments), arguments.get("on_progress")
    predictor = predictor_of(model, predictor, options, arguments)
    return advising.advise(model, predictor, options, arguments.get("threads"), output, verify, *measuring)


def compare(
    base: Model | Sequence[Model | Step],
    new: Model | Sequence[Model | Step],
    predictor: Predictor | StrPath | None = None,
    *,
    pipeline: bool = False,
    calls: Sequence[int] | None = None,
    max_slower: float | str | None = None,
    **arguments: Unpack[DecidingArguments],
) -> Comparison:
    """How much slower or faster `new` is than `base`, and in which modules.

    Both are predicted, or with `device` measured there in turn. `max_slower` is "10%" or 0.1, and sets `passed`.
    With `pipeline`, each side is a list of models or `Step`s, and `calls` has how often each runs.
    """
    from edgemeter.jobs import comparing

    shapes, signature = reading_of(arguments)
    options = options_from(input_shapes=SharedShapes(shapes), signature=signature, op_costs=arguments.get("op_costs"))
    measuring = measuring_of(arguments), arguments.get("on_progress")
    if pipeline:
        sides, chosen = [steps_of(side, calls) for side in (base, new)], (predictor, arguments.get("on"))
        return comparing.compare_pipelines(sides, *chosen, options, arguments.get("threads"), max_slower, *measuring)
    check_no_calls(calls)
    predictor = predictor_of(base, predictor, options, arguments)
    return comparing.compare([base, new], predictor, options, arguments.get("threads"), max_slower, *measuring)
