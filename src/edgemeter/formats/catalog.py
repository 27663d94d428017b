"""The formats of models. A reader or a writer is imported only when it is used."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgemeter.formats.input_shapes import InputShapes, Known
from edgemeter.records.registry import Registry


class ReadOptions(NamedTuple):
    """What a reader is told besides the file's name and bytes."""

    input_shapes: InputShapes
    signature: str | None = None
    known: Known | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    """Functions are named as "module:function"."""

    name: str  # as Graphs, runtimes and predictors have it
    title: str  # as messages have it
    read: str | None  # (name, bytes, ReadOptions) to a Graph. None: it comes only in a container, or from Python
    magic: tuple[int, bytes] | None = None  # where its files hold which bytes. Only built-in formats can do without
    has_signatures: bool = False
    write: str | None = None  # a GraphBuilder's Graph to bytes. A runtime's first format needs it, for the probes
    ops_like: Literal["tflite", "onnx"] | None = None  # whose layout, and spelling of ops, its probes have
    precisions: tuple[tuple[str, float], ...] = (("float32", 1.0),)  # of its probes, with each one's share of a build
    packs: str | None = None  # the format whose ops it holds, so that no converter stands between them
    is_final: bool = False  # it is made for one runtime, so another takes it only if that runtime's facts say so
    is_exported: bool = False  # real models are converted to it and rewritten in it, with their weights in the file
    is_for_language: bool = False  # it holds only decoders, whose ops follow from their sizes
    stores_shapes: bool = False  # every tensor's, for one size of its inputs
    pads_by_itself: bool = False  # a window's padding is only `same` or `valid`, and a pool never rounds up
    scales_on_tensors: bool = False  # a quantized tensor carries its scale, so a change of scale takes an op

    def __post_init__(self) -> None:
        if self.write and self.ops_like not in ("tflite", "onnx"):
            raise ValueError('a format that is written needs ops_like="tflite" or "onnx"')

    @property
    def channels_last(self) -> bool:
        return self.ops_like == "tflite"

    def marks(self, head: bytes) -> bool:
        return self.magic is not None and head.startswith(self.magic[1], self.magic[0])


FORMATS = Registry(
    "format",
    Format,
    (
        Format(
            name="tflite",
            title="TFLite",
            read="edgemeter.formats.tflite.reader:read_tflite",
            magic=(4, b"TFL3"),
            has_signatures=True,
            write="edgemeter.formats.tflite.writer:write_tflite",
            ops_like="tflite",
            precisions=(("float32", 1.0), ("int8", 0.6), ("uint8", 0.25), ("dynamic", 0.25), ("int4", 0.1)),
            is_exported=True,
            stores_shapes=True,
            pads_by_itself=True,
            scales_on_tensors=True,
            is_final=True,
        ),
        Format(
            name="onnx",
            title="ONNX",
            read="edgemeter.formats.onnx.reader:read_onnx",
            write="edgemeter.formats.onnx.writer:write_onnx",
            ops_like="onnx",
            precisions=(
                ("float32", 1.0),
                ("uint8", 0.25),
                ("int8", 0.08),
                ("qdq", 0.12),
                ("dynamic", 0.08),
                ("int4", 0.06),
                ("int4_float", 0.02),
            ),
            is_exported=True,
        ),
        Format(
            name="ort",
            title="ORT",
            read="edgemeter.formats.onnx.ort_format:read_ort",
            magic=(4, b"ORTM"),
            packs="onnx",
            is_final=True,
        ),
        Format(
            name="tensorflow",
            title="TensorFlow",
            read="edgemeter.formats.tensorflow.files:read_tensorflow",
            has_signatures=True,
        ),
        Format(
            name="ncnn",
            title="ncnn",
            read="edgemeter.formats.ncnn.reader:read_ncnn",
            magic=(0, b"7767517"),
            write="edgemeter.formats.ncnn.writer:write_ncnn",
            ops_like="onnx",
            precisions=(("float32", 1.0), ("dynamic", 0.4)),
            is_final=True,
        ),
        Format(
            name="gguf",
            title="GGUF",
            read="edgemeter.formats.language.reader:read_gguf",
            magic=(0, b"GGUF"),
            is_for_language=True,
            ops_like="onnx",
            is_final=True,
        ),
        Format(name="keras", title="Keras", read=None),
        Format(name="pytorch", title="PyTorch", read=None),
        Format(name="nn-meter-ir", title="IR", read="edgemeter.formats.nn_meter.reader:read_ir_file"),
    ),
)


EXPORTED = tuple(each.name for each in FORMATS.builtin.values() if each.is_exported)
USUAL_FORMAT = EXPORTED[0]  # where no model or runtime says otherwise


def is_for_language(model_format: str) -> bool:
    return model_format in FORMATS.builtin and FORMATS[model_format].is_for_language


def format_titled(title: str) -> Format | None:
    """None for a container, such as "zip"."""
    return next((each for each in FORMATS if each.title == title), None)
