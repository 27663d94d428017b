"""Language models that are stored as sizes and weights, with no ops: GGUF files and Hugging Face configs."""

from edgemeter.formats.format import Format

GGUF = Format(
    name="gguf",
    title="GGUF",
    read="edgemeter.formats.language.reader:read_gguf",
    magic=(0, b"GGUF"),
    is_for_language=True,
    ops_like="onnx",
    is_final=True,
)
