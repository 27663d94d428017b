"""Loading, editing and quantizing ONNX files."""
