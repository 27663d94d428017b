"""Measure and predict the latency of neural networks on real devices."""

from importlib import import_module

from edgemeter.records.version import VERSION as __version__

TYPE_CHECKING = False  # importing `typing` takes 10 ms, in which the program could not yet answer Ctrl-C

if TYPE_CHECKING:
    from edgemeter import graphdef
    from edgemeter.api.deciding import advise, compare
    from edgemeter.api.explaining import explain, report
    from edgemeter.api.measuring import check_device, import_logs, list_devices, measure, measure_many
    from edgemeter.api.models import example, inspect, load, plugins
    from edgemeter.api.predicting import predict, predict_many, predictors
    from edgemeter.api.preparing import convert, freeze, quantize, weights
    from edgemeter.api.training import build, calibrate, evaluate, fit
    from edgemeter.formats.network.network import Network
    from edgemeter.formats.torch.modules import TorchModel
    from edgemeter.graph.model import Graph
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.predictor.prediction import Prediction
    from edgemeter.records.errors import EdgemeterError
    from edgemeter.records.pipeline import Step
    from edgemeter.records.registry import Plugin
    from edgemeter.records.results.advice import Advice
    from edgemeter.records.results.comparison import Comparison
    from edgemeter.records.results.device_report import DeviceReport
    from edgemeter.records.results.evaluation import Evaluation
    from edgemeter.records.results.explanation import Explanation
    from edgemeter.records.results.inspection import Inspection
    from edgemeter.records.results.measurement import Measurement
    from edgemeter.records.results.preparation import NoGain, Preparation
    from edgemeter.records.results.shown import Results
    from edgemeter.records.setup import Setup

__all__ = [
    "Advice",
    "Comparison",
    "DeviceReport",
    "EdgemeterError",
    "Evaluation",
    "Explanation",
    "Graph",
    "Inspection",
    "Measurement",
    "Network",
    "NoGain",
    "Plugin",
    "Prediction",
    "Predictor",
    "Preparation",
    "Results",
    "Setup",
    "Step",
    "TorchModel",
    "__version__",
    "advise",
    "build",
    "calibrate",
    "check_device",
    "compare",
    "convert",
    "evaluate",
    "example",
    "explain",
    "fit",
    "freeze",
    "graphdef",
    "import_logs",
    "inspect",
    "list_devices",
    "load",
    "measure",
    "measure_many",
    "plugins",
    "predict",
    "predict_many",
    "predictors",
    "quantize",
    "report",
    "weights",
]

# Imported on first use, so that each command pays only for what it needs.
_MODULES = {
    "api.models": "example inspect load plugins",
    "api.predicting": "predict predict_many predictors",
    "api.measuring": "check_device import_logs list_devices measure measure_many",
    "api.training": "build calibrate evaluate fit",
    "api.deciding": "advise compare",
    "api.explaining": "explain report",
    "api.preparing": "convert freeze quantize weights",
    "formats.network.network": "Network",
    "formats.torch.modules": "TorchModel",
    "graph.model": "Graph",
    "predicting.predictor": "Predictor",
    "predictor.prediction": "Prediction",
    "records.errors": "EdgemeterError",
    "records.pipeline": "Step",
    "records.registry": "Plugin",
    "records.results.advice": "Advice",
    "records.results.comparison": "Comparison",
    "records.results.device_report": "DeviceReport",
    "records.results.evaluation": "Evaluation",
    "records.results.explanation": "Explanation",
    "records.results.inspection": "Inspection",
    "records.results.measurement": "Measurement",
    "records.results.preparation": "Preparation NoGain",
    "records.results.shown": "Results",
    "records.setup": "Setup",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "graphdef":
            return import_module("edgemeter.graphdef")
        if name not in _HOMES:
            raise AttributeError(f"module 'edgemeter' has no attribute {name!r}")
        found = getattr(import_module(f"edgemeter.{_HOMES[name]}"), name)
        if not isinstance(found, type):
            found = import_module("edgemeter.records.arguments").checked(found)
            found.__module__ = __name__  # where pickle will look for it
        return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return list(__all__)
