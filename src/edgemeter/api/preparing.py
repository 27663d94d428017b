"""Freezing, converting and quantizing models, and exporting their weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from edgemeter.api.arguments import ModelArguments, OnProgress, SetupArguments, reading_of, setup_of
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.jobs import preparing
from edgemeter.measuring.request import Request
from edgemeter.prepare.checking import EIGHT_BITS, HALF_PRECISION, NOT_LOST, tolerance_or
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.quantization.labels import Labels
from edgemeter.prepare.quantization.quantizing import QuantizeOptions
from edgemeter.prepare.samples import Data, Feeding
from edgemeter.records.arguments import named_value, size_options
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Preparation
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model

if TYPE_CHECKING:
    from edgemeter.predicting.predictor import Predictor


class PrepareArguments(ModelArguments, total=False):
    checkpoint: StrPath | None
    inputs: Inputs | None
    data: Data | None
    pixels: str | None
    tolerance: float | None


class QuantizeArguments(PrepareArguments, SetupArguments, total=False):
    pass


def choices_of(given: PrepareArguments, outputs: Sequence[str], labels: Labels | None = None) -> Choices:
    shapes, signature = reading_of(given)
    feeding = Feeding(given.get("data"), named_inputs(given.get("inputs")), shapes or {}, given.get("pixels"))
    feeding = replace(feeding, not_samples=(labels,) if isinstance(labels, str | os.PathLike) else ())
    return Choices(feeding, signature, given.get("checkpoint"), outputs)


def freeze(
    model: Model,
    output: StrPath,
    *,
    outputs: Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    meta_graph: StrPath | None = None,
    **arguments: Unpack[PrepareArguments],
) -> Preparation:
    """Write a TensorFlow model as one graph that needs no checkpoint, vocabulary file or initializer."""
    choices = choices_of(arguments, outputs)
    return preparing.freeze(model, output, choices, arguments.get("tolerance"), constants, meta_graph)


def convert(
    model: Model,
    output: StrPath,
    *,
    outputs: Sequence[str] = (),
    random_weights: bool = False,
    **arguments: Unpack[PrepareArguments],
) -> Preparation:
    """Write a model in the format that `output` ends in: .tflite, .onnx, or .json for nn-Meter's IR.

    A named model gets its pretrained weights, unless `random_weights` is set.
    """
    return preparing.convert(model, output, choices_of(arguments, outputs), arguments.get("tolerance"), random_weights)


def quantize(
    model: Model,
    output: StrPath,
    *,
    to: str = "int8",
    skip: Sequence[str] = (),
    outputs: Sequence[str] = (),
    device: str = "local",
    threads: int = 1,
    duration: str | float = 1.0,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_progress: OnProgress | None = None,
    min_agreement: float | None = None,
    task: str | None = None,
    weight_bits: int | None = None,
    calibration: str | None = None,
    random_weights: bool = False,
    steps: Mapping[str, str] | None = None,
    repair: bool = True,
    labels: Labels | None = None,
    on: str | None = None,
    predictor: "Predictor | StrPath | None" = None,
    plot: StrPath | None = None,
    **arguments: Unpack[QuantizeArguments],
) -> Preparation:
    """Quantize to "int8", "int16", "dynamic", "weights", "fp16" or "int4".

    The times before and after are measured on `device`, or predicted for `on` or by `predictor`.
    With `min_agreement`, the result is the fastest form that agrees with the float model on that share of `data`.
    If no such form pays, NoGain is raised. Both have `trade_offs`, which `plot` draws.
    """
    from edgemeter.jobs import quantizing

    usual = HALF_PRECISION if to == "fp16" else NOT_LOST if min_agreement else EIGHT_BITS
    tolerance = tolerance_or(arguments.get("tolerance"), usual)
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    options = QuantizeOptions(
        to, tolerance, patterns, weight_bits, calibration, min_agreement, task, steps or {}, repair, labels
    )
    request = Request(**setup_of(arguments, device=device, threads=threads, duration=duration, timeout=timeout))
    words = words_of(model, arguments, options, outputs, random_weights)
    asked = quantizing.Asked(output, plot, choices_of(arguments, outputs, labels), options, random_weights, words)
    return quantizing.quantize(model, asked, quantizing.Target(request, predictor, on), on_progress)


def words_of(
    model: Model, given: PrepareArguments, options: QuantizeOptions, outputs: Sequence[str], random_weights: bool
) -> list[str]:
    """The start of a command that reads the model and its samples as this call does. Capitals stand for an object."""

    def text(value: object, stand_in: str) -> str:
        return str(value) if isinstance(value, str | int | float | os.PathLike) else stand_in

    shapes = given.get("input_shapes") or {}
    shapes = shapes if isinstance(shapes, Mapping) else {"": shapes}
    values: dict[str, Sequence[object]] = {
        "--data": [] if given.get("data") is None else [text(given["data"], "SAMPLES")],
        "--input": [named_value(name, text(x, "FILE.npy")) for name, x in named_inputs(given.get("inputs")).items()],
        "--signature": [given.get("signature")],
        "--checkpoint": [given.get("checkpoint")],
        "--output": outputs,
        "--pixels": [given.get("pixels")],
        "--skip": options.skip,
        "--weight-bits": [options.weight_bits],
        "--task": [options.task],
        "--labels": [] if options.labels is None else [text(options.labels, "LABELS")],
    }
    pairs = [word for flag, own in values.items() for each in own if each is not None for word in (flag, str(each))]
    flags = ["--random-weights"] * random_weights + ["--no-repair"] * (not options.repair)
    sizes = size_options(shapes, given.get("dims") or {})
    return ["edgemeter", "quantize", text(model, "MODEL"), *pairs, *sizes, *flags]


def weights(
    model: Model,
    output: StrPath,
    *,
    target: str | None = None,
    to: str | None = None,
    outputs: Sequence[str] = (),
    **arguments: Unpack[PrepareArguments],
) -> Preparation:
    """Write a folder of .npy files with a manifest. `target` may be "compute-library", and `to` "qasymm8"."""
    return preparing.weights(model, output, choices_of(arguments, outputs), arguments.get("tolerance"), target, to)
