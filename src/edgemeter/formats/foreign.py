"""Formats that edgemeter does not read, so that it can name them and say what to give instead."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from edgemeter.records.errors import EdgemeterError

# As in ONNX, a small version comes first. Then comes a list of inputs, where ONNX has its producer's name.
CORE_ML_HEAD = rb"\x08[\x02-\x1f]\x12[\x80-\xff]*[\x01-\x7f]\n"

PYTORCH_EXPORT = "Save the model with torch.export.save, or pass the nn.Module in Python"
_SOURCE = "Give the ONNX, TFLite or PyTorch model that it was made from"
_TO_ONNX = "Convert it to ONNX, and give that file"


class Foreign(NamedTuple):
    what: str
    fix: str
    endings: tuple[str, ...] = ()  # of its files, or of a member that marks its folders and archives
    head: bytes | None = None  # a pattern for its first bytes


_FORMATS = (
    Foreign(
        "an ExecuTorch program of another version", "Give the .pt2 file that it came from", (), b"....ET(?!12)[0-9]{2}"
    ),
    Foreign("a Core ML model", _SOURCE, (".mlmodel", "com.apple.coreml", "coremldata.bin"), CORE_ML_HEAD),
    Foreign("a TensorRT engine", _SOURCE, (".engine", ".plan", ".trt"), b"[fp]trt"),
    Foreign("an OpenVINO model", _SOURCE, (), rb"(<\?xml[^>]*>)?\s*<net\s"),
    Foreign("a model compiled for Rockchip's NPU", _SOURCE, (".rknn", ".rkllm"), b"RKNN"),
    Foreign("a model compiled for Hailo", _SOURCE, (".hef",), b"\x01HEF"),
    Foreign("a Qualcomm DLC model", _SOURCE, (".dlc", "dlc.metadata")),
    Foreign("an MNN model", _SOURCE, (".mnn",)),
    Foreign("a PaddlePaddle model", _TO_ONNX, (".pdmodel", ".pdiparams")),
    Foreign("a Caffe model", _TO_ONNX, (".caffemodel", ".prototxt")),
    Foreign("a Darknet model", _TO_ONNX, (".weights",), rb"(\s|#[^\n]*\n)*\[net\]"),
    Foreign("a file of ggml, which came before GGUF", "Convert it to GGUF", (), b"lmgg|fmgg|tjgg"),
    Foreign(
        "a safetensors file, which has weights and no graph",
        "Name the folder with its config.json as hf:FOLDER",
        (".safetensors",),
        rb'....\0\0\0\0\{"',
    ),
)


def refuse_by_content(name: str, head: bytes) -> None:
    for foreign in _FORMATS:
        if foreign.head and re.match(foreign.head, head, re.DOTALL):
            raise _refusal(name, foreign)


def refuse_by_name(subject: str, names: Iterable[str]) -> None:
    """`names` are the file's own, or those of an archive's or a folder's members."""
    names = [name.lower().rstrip("/") for name in names]
    for foreign in _FORMATS:
        if any(name.endswith(foreign.endings) for name in names):
            raise _refusal(subject, foreign)


def _refusal(subject: str, found: Foreign) -> EdgemeterError:
    return EdgemeterError(subject, f"this is {found.what}, and edgemeter does not read that format", found.fix)
