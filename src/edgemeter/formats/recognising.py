"""Telling a model's format by its content."""

import os
import re

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.foreign import CORE_ML_HEAD, refuse_by_content, refuse_by_name
from edgemeter.formats.hub import is_named
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath, decode_unicode, open_input, plain_lines, refuse_stand_in

HEAD_BYTES = 4096
MAX_PROTOBUF_BYTES = (2 << 30) - 1

_EXPORT = (
    "Give a TFLite, ONNX, TensorFlow, Keras, .pt2, ncnn, GGUF or nn-Meter IR model, or install its format's plug-in"
)
PYTORCH_EXPORT = "Save the model with torch.export.save, or pass the nn.Module in Python"
_OTHER_FILES = (
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a Python pickle, which is never loaded", PYTORCH_EXPORT),
    ((b"\xdd\x85v\x00",), "ncnn's binary .param.bin, which has no names", "Give the text .param file"),
    ((b'{"format":"edgemeter.',), "a file of edgemeter's results, not a model", "Name a model"),
)
_TEXT_PROTO = re.compile(
    r"(\s|#[^\n]*\n)*(node|versions|library|meta_info_def|graph_def|graph|meta_graphs|saved_model_schema_version)\s*[:{<]"
)
_SUFFIXES = ".tflite .onnx .ort .pb .pbtxt .meta .pt .pth .pt2 .keras .h5 .xz .gz .tgz .tar .json .jsonl .param .gguf"


def recognise(name: str, head: bytes) -> str:
    """The format, or the container, as messages name it."""
    if marked := next((each for each in FORMATS.builtin.values() if each.marks(head)), None):
        return marked.title
    # An ONNX file opens with a small IR version; a SavedModel opens with 1 and then a large message.
    if len(head) > 2 and head[0] == 8 and 2 <= head[1] < 32 and not re.match(CORE_ML_HEAD, head, re.DOTALL):
        return "ONNX"
    if marked := next((each for each in FORMATS.added if each.marks(head)), None):  # it may be JSON, or a zip
        return marked.title
    refuse_by_content(name, head)
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith((b"\xfd7zXZ", b"\x1f\x8b", b"BZh")) or head[257:262] == b"ustar":
        return "tar"
    if head.startswith(b"\x89HDF"):
        return "Keras"
    refuse_stand_in(name, head)
    refuse_by_name(name, [name])
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, what, fix in _OTHER_FILES:
        if start.startswith(prefixes):
            raise EdgemeterError(name, f"this is {what}", fix)
    text = decode_unicode(head)
    binary = re.search(r"[\x00-\x08\x0e-\x19]", text)
    if re.match(r"\s*7767517\s", text):
        return "ncnn"
    if not binary and text.lstrip().startswith("{"):
        return "IR"
    if not binary and re.match(r"\s*\[\s*\{", text):
        raise EdgemeterError(name, "this is a JSON array", "Write one model on each line, as JSON Lines")
    if not binary and re.match(r"\s*(```|//|/\*)", text):
        raise EdgemeterError(name, "the file opens with a comment or a Markdown fence", "Remove that")
    if text.startswith("\x1b["):
        raise EdgemeterError(name, "the file holds a terminal's colour codes", "Save it without them")
    if is_text_proto(head) or (binary and head.startswith((b"\x08\x01\x12", b"\n", b"\x12", b'"'))):
        return "TensorFlow"
    raise EdgemeterError(name, "not a model in a known format", _EXPORT)


def check_size(name: str, kind: str, size: int) -> None:
    if kind in ("ONNX", "TensorFlow") and size > MAX_PROTOBUF_BYTES:
        raise EdgemeterError(name, "larger than protobuf's limit of 2 GB", "Export it with its weights in other files")


def is_text_proto(head: bytes) -> bool:
    """A head of nothing but comments is taken for a licence before one."""
    text = plain_lines(decode_unicode(head[:HEAD_BYTES]))
    only_comments = len(head) >= HEAD_BYTES and all(line.startswith("#") for line in text.split("\n") if line.strip())
    return only_comments or bool(_TEXT_PROTO.match(text))


def is_model_file(path: StrPath) -> bool:
    """Whether a path is meant as one model, by its content or, for a broken one, by its name."""
    if os.path.isdir(path) or is_named(path):
        return True
    with open_input(path) as file:
        head = file.read(HEAD_BYTES)
    if re.match(r'\s*\{.*"format"\s*:\s*"edgemeter\.', decode_unicode(head), re.DOTALL):
        return False
    try:
        return bool(recognise(str(path), head))
    except EdgemeterError:
        return str(path).lower().endswith(tuple(_SUFFIXES.split()))
