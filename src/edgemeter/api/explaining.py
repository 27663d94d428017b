"""Explaining results, and writing them as reports."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from edgemeter.api.arguments import ModelArguments, OnProgress, reading_of
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.jobs import explaining
from edgemeter.jobs.results import Given, Record
from edgemeter.predicting.predictor import Predictor
from edgemeter.records.files import StrPath
from edgemeter.records.results.explanation import Explanation
from edgemeter.runtimes.loading import Model
from edgemeter.timing.job import DEFAULT_DURATION_S


def explain(
    a: Given | Model,
    b: Given | None = None,
    *,
    predictor: Predictor | StrPath | None = None,
    models_file: StrPath | None = None,
    device: str | None = None,
    model: StrPath | None = None,
    binaries: Sequence[StrPath] = (),
    duration: str | float = DEFAULT_DURATION_S,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_progress: OnProgress | None = None,
    **arguments: Unpack[ModelArguments],
) -> Explanation:
    """Why a result is what it is, or why B differs from A.

    With `predictor`, A is a model, and its prediction is compared with B. With `device`, the model is measured again
    there, one suspected factor at a time; `model` is its file, if the results name none that is here.
    """
    shapes, signature = reading = reading_of(arguments)
    found, first, second = explaining.explain(a, b, predictor, models_file, reading)
    if device is None:
        return found
    from edgemeter.measuring.experiments import run_experiment
    from edgemeter.measuring.request import Request

    request = Request(device=device, input_shapes=shapes, signature=signature, duration=duration, timeout=timeout)
    return run_experiment(found, first, second, request, model, [os.fspath(binary) for binary in binaries], on_progress)


def report(results: StrPath | Record | Iterable[StrPath | Record], output: StrPath, *, format: str) -> list[Path]:
    """Write results, or those in logs and saved files. Returns the reports' paths.

    For `html` and `csv`, two inputs make a comparison. For `vlab`, `output` is a folder or a .json file.
    """
    from edgemeter.jobs import reporting

    return reporting.report(results, output, format)
