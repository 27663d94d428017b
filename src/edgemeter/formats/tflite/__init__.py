"""TFLite files."""

from edgemeter.formats.format import Format

TFLITE = Format(
    name="tflite",
    title="TFLite",
    read="edgemeter.formats.tflite.reader:read_tflite",
    magic=(4, b"TFL3"),
    has_signatures=True,
    write="edgemeter.formats.tflite.writer:write_tflite",
    ops_like="tflite",
    precisions=(("float32", 1.0), ("int8", 0.6), ("uint8", 0.25), ("dynamic", 0.25), ("int4", 0.1)),
    micro="edgemeter.formats.tflite.micro:micro_needs",
    is_exported=True,
    stores_shapes=True,
    pads_by_itself=True,
    scales_on_tensors=True,
    is_final=True,
    quantizer="edgemeter.prepare.tflite.quantizer:TfliteQuantizer",
    write_edited="edgemeter.prepare.tflite.edited:edited_tflite",
    open_weights="edgemeter.prepare.weights.opening:open_tflite",
)
