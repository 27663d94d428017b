"""Telling a model's format by its content."""

import os
import re
from collections.abc import Mapping
from pkgutil import resolve_name

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.foreign import CORE_ML_HEAD, PYTORCH_EXPORT, refuse_by_content, refuse_by_name
from edgemeter.formats.format import HEAD_BYTES, Format
from edgemeter.formats.hub import is_named
from edgemeter.formats.ncnn import NCNN
from edgemeter.formats.network import NETWORK
from edgemeter.formats.nn_meter import IR
from edgemeter.formats.onnx import ONNX
from edgemeter.formats.tensorflow import TENSORFLOW
from edgemeter.formats.tensorflow.text_proto import is_text_proto
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath, decode_unicode, open_input, refuse_stand_in

ZIP_HEAD = b"PK\x03\x04"
ARCHIVE = Format(name="archive", title="archive", read=None)  # a zip file, a tarball or a LiteRT-LM bundle

_EXPORT = (
    "Give a TFLite, ONNX, TensorFlow, Keras, .pt2, ncnn, GGUF or nn-Meter IR model, or install its format's plug-in"
)
_OTHER_FILES = (
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a Python pickle, which is never loaded", PYTORCH_EXPORT),
    ((b"\xdd\x85v\x00",), "ncnn's binary .param.bin, which has no names", "Give the text .param file"),
    ((b'{"format":"edgemeter.',), "a file of edgemeter's results, not a model", "Name a model"),
)
_SUFFIXES = ".tflite .onnx .ort .pb .pbtxt .meta .pt .pth .pt2 .keras .h5 .xz .gz .tgz .tar .json .jsonl .param .gguf"


def recognise(name: str, head: bytes) -> Format:
    if marked := next((each for each in FORMATS.builtin.values() if each.marks(head)), None):
        return marked
    # An ONNX file opens with a small IR version; a SavedModel opens with 1 and then a large message.
    if len(head) > 2 and head[0] == 8 and 2 <= head[1] < 32 and not re.match(CORE_ML_HEAD, head, re.DOTALL):
        return ONNX
    if marked := next((each for each in FORMATS.added if each.marks(head)), None):  # it may be JSON, or a zip
        return marked
    refuse_by_content(name, head)
    if head.startswith((ZIP_HEAD, b"\xfd7zXZ", b"\x1f\x8b", b"BZh", b"LITERTLM")) or head[257:262] == b"ustar":
        return ARCHIVE
    if head.lstrip(b"\0").startswith(ZIP_HEAD):  # MediaPipe aligns a bundle's members so
        return ARCHIVE
    refuse_stand_in(name, head)
    refuse_by_name(name, [name])
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, what, fix in _OTHER_FILES:
        if start.startswith(prefixes):
            raise EdgemeterError(name, f"this is {what}", fix)
    text = decode_unicode(head)
    binary = re.search(r"[\x00-\x08\x0e-\x19]", text)
    if re.match(r"\s*7767517\s", text):
        return NCNN
    if not binary and text.lstrip().startswith("{"):
        return IR
    if not binary and re.match(r"\s*\[\s*\{", text):
        raise EdgemeterError(name, "this is a JSON array", "Write one model on each line, as JSON Lines")
    if not binary and re.match(r"\s*(```|//|/\*)", text):
        raise EdgemeterError(name, "the file opens with a comment or a Markdown fence", "Remove that")
    if text.startswith("\x1b["):
        raise EdgemeterError(name, "the file holds a terminal's colour codes", "Save it without them")
    if is_text_proto(head) or (binary and head.startswith((b"\x08\x01\x12", b"\n", b"\x12", b'"'))):
        return TENSORFLOW
    raise EdgemeterError(name, "not a model in a known format", _EXPORT)


def recognise_file(path: str, name: str | None = None) -> Format:
    """A zip file may be one model, and not an archive of them. `name` is what errors call the file."""
    with open_input(path) as file:
        head = file.read(HEAD_BYTES)
    found = recognise(name or path, head)
    check_size(name or path, found, os.path.getsize(path))
    if found is not ARCHIVE or not head.startswith(ZIP_HEAD):
        return found
    from edgemeter.formats.archives import zip_names

    names = zip_names(path)
    return next((model_format for model_format in FORMATS if model_format.marked_among(names)), ARCHIVE)


def recognise_object(model: object) -> tuple[str, Format]:
    """What to call it, and its format. That goes by its classes, so that no framework is imported to ask."""
    name = type(model).__name__
    if isinstance(model, Mapping):
        return name, IR
    classes = {name, *(f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in type(model).__mro__)}
    for found in (NETWORK, *FORMATS.builtin.values()):
        if not classes.isdisjoint(found.classes):
            return resolve_name(found.name_of)(model) if found.name_of else getattr(model, "name", name), found
    fix = "Give a path, nn-Meter's IR, a Keras model or an nn.Module"
    raise EdgemeterError("model", f"this object is not a model, but of the type {name}", fix)


def check_size(name: str, found: Format, size: int) -> None:
    if found.max_bytes and size > found.max_bytes:
        raise EdgemeterError(name, "larger than protobuf's limit of 2 GB", "Export it with its weights in other files")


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
