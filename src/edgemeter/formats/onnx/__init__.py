"""ONNX files."""

from edgemeter.formats.format import MAX_PROTOBUF_BYTES, Format

ONNX = Format(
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
    max_bytes=MAX_PROTOBUF_BYTES,
    classes=("ModelProto",),
    quantizer="edgemeter.prepare.onnx.quantizer:OnnxQuantizer",
    write_edited="edgemeter.prepare.onnx.edited:edited_onnx",
    open_weights="edgemeter.prepare.weights.opening:open_onnx",
)
ORT = Format(
    name="ort",
    title="ORT",
    read="edgemeter.formats.onnx.ort_format:read_ort",
    magic=(4, b"ORTM"),
    packs="onnx",
    is_final=True,
)
