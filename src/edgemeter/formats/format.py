"""The record of a format of models. The code that it names is imported only when it is used."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from edgemeter.formats.input_shapes import InputShapes, Known

HEAD_BYTES = 4096  # of a file, by which its format is told
MAX_PROTOBUF_BYTES = (2 << 30) - 1


class ReadOptions(NamedTuple):
    """What a reader is told besides the file's name and bytes."""

    input_shapes: InputShapes
    signature: str | None = None
    known: Known | None = None


class MicroNeeds(NamedTuple):
    """Of a format's runtime for microcontrollers."""

    arena_bytes: int | None  # None if it can't load the model, or a shape is unknown
    lacks: tuple[str, ...]  # the ops that it has no kernel for


class Format(msgspec.Struct, frozen=True, kw_only=True):
    """Functions are named as "module:function"."""

    name: str  # as Graphs, runtimes and predictors have it
    title: str  # as messages have it
    read: str | None  # (name, bytes, ReadOptions) to a Graph. None: it has no such files, or they need `read_path`
    magic: tuple[int, bytes] | None = None  # where its files hold which bytes. Only built-in formats can do without
    has_signatures: bool = False
    write: str | None = None  # a GraphBuilder's Graph to bytes. A runtime's first format needs it, for the probes
    ops_like: Literal["tflite", "onnx"] | None = None  # whose layout, and spelling of ops, its probes have
    precisions: tuple[tuple[str, float], ...] = (("float32", 1.0),)  # of its probes, with each one's share of a build
    narrows_depthwise: bool = False  # its quantizer gives every depthwise convolution int8 weights
    micro: str | None = None  # "module:function", from a Graph to its MicroNeeds
    packs: str | None = None  # the format whose ops it holds, so that no converter stands between them
    is_final: bool = False  # it is made for one runtime, so another takes it only if that runtime's facts say so
    is_exported: bool = False  # real models are converted to it and rewritten in it, with their weights in the file
    is_for_language: bool = False  # it holds only decoders, whose ops follow from their sizes
    is_description: bool = False  # it holds no weights
    stores_shapes: bool = False  # every tensor's, for one size of its inputs
    pads_by_itself: bool = False  # a window's padding is only `same` or `valid`, and a pool never rounds up
    scales_on_tensors: bool = False  # a quantized tensor carries its scale, so a change of scale takes an op
    max_bytes: int | None = None  # of a file
    # Of a format whose files are zip archives, or that Python holds as objects.
    marker: str | None = None  # a pattern for the name of a member that only its archives have
    read_path: str | None = None  # (path, ReadOptions) to a Graph
    needs_framework: bool = False  # to read its files, which are then known to be sound
    classes: tuple[str, ...] = ()  # of its objects, as `package.Class` or `Class`
    read_object: str | None = None  # (name, object, input shapes) to a Graph. None: the object is a protobuf message
    name_of: str | None = None  # an object to what messages call it
    # What `prepare` can do with its models.
    convert: str | None = None  # (Source, Format, Choices, tolerance, static) to a checked file of that other format
    made_from: str | None = None  # the one format that converts to it, where that is not `is_exported`
    write_program: str | None = None  # (name, PyTorch's ExportedProgram with fixed shapes) to bytes
    converts_best_to: str | None = None
    quantizer: str | None = None  # a class
    write_edited: str | None = None  # the original's Graph and an edited one to bytes
    open_weights: str | None = None  # (Source, Choices, as_layers) to its weights

    def __post_init__(self) -> None:
        if self.write and self.ops_like not in ("tflite", "onnx"):
            raise ValueError('a format that is written needs ops_like="tflite" or "onnx"')

    @property
    def channels_last(self) -> bool:
        return self.ops_like == "tflite"

    def marked_among(self, names: Sequence[str]) -> list[str]:
        """Those of an archive's members that show it to be of this format."""
        return [name for name in names if self.marker and re.fullmatch(self.marker, name)]

    def marks(self, head: bytes) -> bool:
        return self.magic is not None and head.startswith(self.magic[1], self.magic[0])
