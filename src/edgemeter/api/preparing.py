"""Freezing, converting and quantizing models, and exporting their weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from edgemeter.api.arguments import ModelArguments, OnProgress, SetupArguments, reading_of, setup_of
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.jobs import preparing
from edgemeter.measuring.request import Request
from edgemeter.prepare.checking import EIGHT_BITS, HALF_PRECISION, NOT_LOST, tolerance_or
from edgemeter.prepare.converting import Choices
from edgemeter.prepare.quantization.quantizing import QuantizeOptions
from edgemeter.prepare.samples import Data, Feeding
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Preparation
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model


class PrepareArguments(ModelArguments, total=False):
    checkpoint: StrPath | None
    inputs: Inputs | None
    data: Data | None
    pixels: str | None
    tolerance: float | None


class QuantizeArguments(PrepareArguments, SetupArguments, total=False):
    pass


def choices_of(given: PrepareArguments, outputs: Sequence[str]) -> Choices:
    shapes, signature = reading_of(given)
    feeding = Feeding(given.get("data"), named_inputs(given.get("inputs")), shapes or {}, given.get("pixels"))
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
    **arguments: Unpack[QuantizeArguments],
) -> Preparation:
    """Quantize to "int8", "fp16", "dynamic" or "int4", then time the model before and after on `device`.

    With `min_agreement`, the layers that cause the most error stay in float, until the result agrees with the
    float model on that share of the held-out samples of `data`.
    """
    usual = HALF_PRECISION if to == "fp16" else NOT_LOST if min_agreement else EIGHT_BITS
    tolerance = tolerance_or(arguments.get("tolerance"), usual)
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    options = QuantizeOptions(to, tolerance, patterns, weight_bits, calibration, min_agreement, task)
    request = Request(**setup_of(arguments, device=device, threads=threads, duration=duration, timeout=timeout))
    choices = choices_of(arguments, outputs)
    return preparing.quantize(model, output, choices, options, random_weights, request, on_progress)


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
