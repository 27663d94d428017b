"""Importing the large frameworks, which only some formats need."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from edgemeter.records.errors import EdgemeterError, brief

_EXTRAS = {
    **dict.fromkeys(("tensorflow", "keras", "h5py", "tf2onnx"), "tensorflow"),
    **dict.fromkeys(("torch", "torchvision", "onnxscript"), "torch"),
    **dict.fromkeys(("litert_quantizer", "sympy"), "quantize"),
    "ray": "ray",
}


def need(module: str, subject: str) -> Any:
    """`subject` is the model that needs the module."""
    package = module.partition(".")[0]
    if module in sys.modules and sys.modules[module] is not None:
        return sys.modules[module]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # On Intel's CPUs, oneDNN rounds differently once weights are constants, so an exact rewrite would fail its check.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        with quietly():
            return importlib.import_module(module)
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _EXTRAS
        state = "is not installed" if absent else f"does not load ({brief(error, 120)})"
        fix = f'Run `pip install ".[{_EXTRAS[package]}]"` in edgemeter\'s folder, or `pip install {package}`'
        raise EdgemeterError(subject, f"this needs {package}, which {state}", fix) from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The frameworks chatter on both streams, from C++ too, and standard output is kept for results."""
    with open(os.devnull, "w") as sink, contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(OSError):
            saved = os.dup(2)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, 2)
            os.dup2(sink.fileno(), 2)
        stack.enter_context(contextlib.redirect_stdout(sink))
        stack.enter_context(contextlib.redirect_stderr(sink))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield
