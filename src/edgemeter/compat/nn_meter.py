"""nn-Meter's Python functions. Write `from edgemeter.compat import nn_meter` in place of `import nn_meter`."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgemeter.api.predicting import predictors
from edgemeter.formats.nn_meter.exporting import to_ir
from edgemeter.formats.nn_meter.reader import parse_ir
from edgemeter.graph.model import Graph
from edgemeter.jobs.models import torchvision_model
from edgemeter.predicting.predictor import Predictor, stored_of
from edgemeter.predictor.catalogue import locate
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import open_input
from edgemeter.runtimes.loading import load_graph

__all__ = [
    "latency_metrics",
    "list_latency_predictors",
    "load_latency_predictor",
    "model_file_to_graph",
    "model_to_graph",
    "nnMeterPredictor",
]

_VERSION = 1.0
_IMAGE = (1, 3, 224, 224)
_MODEL_TYPES = ("pb", "onnx", "torch", "nnmeter-ir", "tflite", "keras")


class _NoSuchPredictor(EdgemeterError, NotImplementedError):
    """nn-Meter raises NotImplementedError for this."""


class _NoSuchModel(EdgemeterError, ValueError):
    """nn-Meter raises ValueError for this."""


class nnMeterPredictor:
    """Get one from `load_latency_predictor`. `predictor` is edgemeter's own, for intervals and kernels."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(
        self, model: Any, model_type: str, input_shape: Sequence[int] = _IMAGE, apply_nni: bool = False
    ) -> np.float64:
        """Milliseconds. What edgemeter would warn of, such as ops with no cost, comes as a Python warning."""
        found = self.predictor.predict(_load(model, model_type, input_shape))
        for message in found.warnings:
            warnings.warn(message, stacklevel=2)
        return np.float64(found.latency_ms)


def list_latency_predictors() -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "version": _VERSION,
            "category": _category(each),
            "kernel_predictors": [str(kind) for kind, model in stored_of(each).kinds.items() if model.samples],
            "package_location": str(locate(each.name)),
        }
        for each in predictors()
    ]


def load_latency_predictor(predictor_name: str, predictor_version: float | None = None) -> nnMeterPredictor:
    """A predictor by its name or its file. Every predictor has the version 1.0."""
    if predictor_version not in (None, _VERSION):
        raise _NoSuchPredictor(predictor_name, f"it has no version {predictor_version}", f"Use {_VERSION}, or none")
    try:
        path = locate(predictor_name)
    except EdgemeterError as error:
        raise _NoSuchPredictor(error.subject, error.cause, error.fix) from None
    return nnMeterPredictor(Predictor.load(path))


def model_file_to_graph(
    filename: str | os.PathLike[str], model_type: str, input_shape: Sequence[int] = _IMAGE, apply_nni: bool = False
) -> dict[str, Any]:
    """nn-Meter's IR. For `torch`, `filename` is a torchvision name or a .pt2 file."""
    if model_type == "nnmeter-ir":
        with open_input(filename) as file:
            return dict(parse_ir(os.fspath(filename), file.read()))
    return model_to_graph(filename, model_type, input_shape)


def model_to_graph(
    model: Any, model_type: str, input_shape: Sequence[int] = _IMAGE, apply_nni: bool = False
) -> dict[str, Any]:
    """nn-Meter's IR."""
    if model_type == "nnmeter-ir" and isinstance(model, dict):
        return model
    ir, messages = to_ir(_load(model, model_type, input_shape))
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return ir


def latency_metrics(
    y_pred: Sequence[float], y_true: Sequence[float]
) -> tuple[float, float, float, float, float, float]:
    """RMSE in ms, RMSPE in percent, RMSE over the mean truth, and the shares within 5%, 10% and 15%."""
    predicted, true = np.asarray(y_pred, np.float64), np.asarray(y_true, np.float64)
    if predicted.shape != true.shape or not true.size:
        raise ValueError(f"{predicted.size} predictions cannot be compared with {true.size} measurements")
    rmse, errors = float(np.sqrt(np.mean((predicted - true) ** 2))), np.abs((predicted - true) / true)
    five, ten, fifteen = (float(np.mean(errors <= limit)) for limit in (0.05, 0.1, 0.15))
    return rmse, 100 * float(np.sqrt(np.mean(errors**2))), rmse / float(true.mean()), five, ten, fifteen


def _load(model: Any, model_type: str, input_shape: Sequence[int]) -> Graph:
    if model_type not in _MODEL_TYPES:
        fix = "Pass the nn.Module as `torch`" if model_type == "nni-ir" else f"Use one of: {', '.join(_MODEL_TYPES)}"
        raise _NoSuchModel("model_type", f"{model_type!r} is not supported", fix)
    if model_type == "torch" and isinstance(model, str) and not os.path.splitext(model)[1]:
        try:
            return torchvision_model(model, tuple(input_shape))
        except EdgemeterError as error:
            raise _NoSuchModel(error.subject, error.cause, error.fix) from error
    is_module = model_type == "torch" and hasattr(model, "forward")
    return load_graph(model, {"": input_shape} if is_module else None)


def _category(predictor: Predictor) -> str:
    setup = predictor.setup
    return "gpu" if setup.delegate == "gpu" else "vpu" if "VPU" in (setup.device or "") else "cpu"
