"""Measure and predict the latency of neural networks on real devices."""

from importlib import import_module

from edgemeter.records.version import VERSION as __version__

TYPE_CHECKING = False  # importing `typing` takes 10 ms, in which the program could not yet answer Ctrl-C

if TYPE_CHECKING:
    from edgemeter import graphdef
    from edgemeter.api.advising import advise
    from edgemeter.api.building import build
    from edgemeter.api.comparing import compare
    from edgemeter.api.devices import check_device, list_devices
    from edgemeter.api.evaluating import evaluate
    from edgemeter.api.explaining import explain
    from edgemeter.api.fitting import calibrate, fit
    from edgemeter.api.importing import import_logs
    from edgemeter.api.measuring import measure, measure_many
    from edgemeter.api.models import example, inspect, load
    from edgemeter.api.plugins import plugins
    from edgemeter.api.predicting import predict, predict_many, predictors
    from edgemeter.api.preparing import convert, freeze, quantize, weights
    from edgemeter.api.reporting import report
    from edgemeter.formats.network.network import Network
    from edgemeter.formats.torch.modules import TorchModel
    from edgemeter.graph.model import Graph
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.predictor.prediction import Prediction
    from edgemeter.records.errors import EdgemeterError
    from edgemeter.records.registry import Plugin
    from edgemeter.records.results.advice import Advice
    from edgemeter.records.results.comparison import Comparison
    from edgemeter.records.results.device_report import DeviceReport
    from edgemeter.records.results.evaluation import Evaluation
    from edgemeter.records.results.explanation import Explanation
    from edgemeter.records.results.inspection import Inspection
    from edgemeter.records.results.measurement import Measurement
    from edgemeter.records.results.preparation import Preparation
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
    "Plugin",
    "Prediction",
    "Predictor",
    "Preparation",
    "Results",
    "Setup",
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
_HOMES = {
    "Advice": "records.results.advice",
    "Comparison": "records.results.comparison",
    "Results": "records.results.shown",
    "advise": "api.advising",
    "compare": "api.comparing",
    "DeviceReport": "records.results.device_report",
    "EdgemeterError": "records.errors",
    "Evaluation": "records.results.evaluation",
    "Explanation": "records.results.explanation",
    "Graph": "graph.model",
    "Inspection": "records.results.inspection",
    "Measurement": "records.results.measurement",
    "Network": "formats.network.network",
    "measure_many": "api.measuring",
    "predict_many": "api.predicting",
    "Prediction": "predictor.prediction",
    "Predictor": "predicting.predictor",
    "Preparation": "records.results.preparation",
    "Setup": "records.setup",
    "TorchModel": "formats.torch.modules",
    "build": "api.building",
    "calibrate": "api.fitting",
    "check_device": "api.devices",
    "evaluate": "api.evaluating",
    "example": "api.models",
    "explain": "api.explaining",
    "fit": "api.fitting",
    "import_logs": "api.importing",
    "inspect": "api.models",
    "list_devices": "api.devices",
    "load": "api.models",
    "measure": "api.measuring",
    "plugins": "api.plugins",
    "Plugin": "records.registry",
    "predict": "api.predicting",
    "predictors": "api.predicting",
    "report": "api.reporting",
    **dict.fromkeys(("convert", "freeze", "quantize", "weights"), "api.preparing"),
}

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
