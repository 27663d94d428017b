"""Importing the large frameworks, which only some formats need."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, TextIO

from edgemeter.records.errors import EdgemeterError, brief

# The extra that installs each package. None: it is in the base, on the systems that it is built for.
_EXTRAS: dict[str, str | None] = {
    **dict.fromkeys(("tensorflow", "keras", "h5py", "tf2onnx"), "tensorflow"),
    **dict.fromkeys(("torch", "torchvision", "onnxscript"), "torch"),
    **dict.fromkeys(("litert_quantizer", "sympy", "onnx_ir"), "quantize"),
    **dict.fromkeys(("timm", "transformers", "huggingface_hub"), "models"),
    "litert_torch": "torch-tflite",
    "ray": "ray",
    "executorch": "executorch",
    "ethosu": "vela",
    "ai_edge_litert": None,
    "onnxruntime": None,
}
_IN_PIP = {"ethosu": "ethos-u-vela"}
_IMPORT_VISION = ("torchvision", "timm", "transformers", "litert_torch")
_VISION_OPS = ("torchvision::nms", "torchvision::qnms")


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
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        with quietly():
            if package in _IMPORT_VISION and "torchvision" not in sys.modules and find_spec("torchvision"):
                _import_torchvision()
            return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        absent = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _EXTRAS
        state = "is not installed" if absent else f"does not load ({brief(error, 120)})"
        in_pip = _IN_PIP.get(package, package)
        fix = f'Run `pip install ".[{_EXTRAS[package]}]"` in edgemeter\'s folder, or `pip install {in_pip}`'
        if _EXTRAS[package] is None:
            fix = f"Run `pip install {package.replace('_', '-')}`, on a system that it is built for"
        raise EdgemeterError(subject, f"this needs {package}, which {state}", fix) from error


def _import_torchvision() -> None:
    """One that was built for another flavour of PyTorch lacks its detection ops, and no model here needs them."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError as error:
        if not any(op in str(error) for op in _VISION_OPS):
            raise
        for op in _VISION_OPS:
            sys.modules["torch"].library.define(op, "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        for loaded in [each for each in sys.modules if each.partition(".")[0] == "torchvision"]:
            del sys.modules[loaded]


class _Muted:
    """Stands in for a standard stream. A library that keeps it, as its log handlers do, later reaches the real one."""

    def __init__(self, stream: TextIO, sink: TextIO) -> None:
        self._stream, self._sink = stream, sink

    def _target(self) -> TextIO:
        return self._stream if self._sink.closed else self._sink

    def write(self, text: str) -> int:
        return self._target().write(text)

    def flush(self) -> None:
        self._target().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Some libraries configure the root logger as they are imported, which is the caller's to do."""
    root = logging.getLogger()
    handlers, level, disabled = root.handlers.copy(), root.level, root.manager.disable
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        logging.disable(disabled)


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
        stack.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout, sink)))
        stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr, sink)))
        stack.enter_context(_root_logger_kept())
        logging.disable()
        yield
