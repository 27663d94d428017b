"""Predicting a stream of models in batches: here, and once it proves long, in worker processes too."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from edgemeter.formats.nn_meter.json_lines import holds_many, lines_among
from edgemeter.predicting.answers import Answer, answer
from edgemeter.predicting.options import PredictOptions
from edgemeter.predictor.engine import Engine
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import text_lines

BATCH = 32
_LARGEST_BATCH, _QUICK_S = 256, 0.05  # models that are quick to predict share the cost models' calls more widely
_ALONE_S = 1.0  # a stream that ends sooner is not worth a worker's start


def each_model(models: Any) -> Iterator[Any]:
    """With each JSON Lines file as its lines. A file that can't be read gives its error in its place."""
    many: Iterable[Any] = [models] if isinstance(models, str | bytes | os.PathLike | Mapping) else models
    for model in many:
        try:
            yield from lines_among(model, text_lines(model)) if holds_many(model) else [model]
        except EdgemeterError as error:
            yield error


def batches(models: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(models, BATCH)), [])


def stream(
    engines: Sequence[Engine], models: Iterator[Any], options: PredictOptions, workers: int | None
) -> Iterator[Answer]:
    """In order. Batches grow from one model, so that the first answer comes at once."""
    if workers is not None and workers < 1:
        raise UsageError("--workers", f"{workers} is too few", "Give 1 or more")
    count = workers or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    size = 1
    spent = 0.0
    while batch := list(islice(models, size)):
        if count > 1 and (workers or spent > _ALONE_S):
            from edgemeter.predicting.workers import in_workers

            yield from in_workers(engines, chain([batch], batches(models)), options, count)
            return
        start = time.perf_counter()
        found = answer(engines, batch, options)
        took = time.perf_counter() - start
        spent += took
        size = min(2 * size, _LARGEST_BATCH if took < _QUICK_S else BATCH)
        yield from found
