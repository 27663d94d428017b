"""ncnn's text `.param` files."""

from edgemeter.formats.format import Format

NCNN = Format(
    name="ncnn",
    title="ncnn",
    read="edgemeter.formats.ncnn.reader:read_ncnn",
    magic=(0, b"7767517"),
    write="edgemeter.formats.ncnn.writer:write_ncnn",
    ops_like="onnx",
    precisions=(("float32", 1.0), ("dynamic", 0.4)),
    narrows_depthwise=True,
    is_final=True,
)
