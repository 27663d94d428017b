"""A builder's Graph to a runnable file of either format."""

from edgemeter.graph.builder import GraphBuilder


def new_builder(model_format: str, precision: str = "float32") -> GraphBuilder:
    return GraphBuilder(channels_last=model_format == "tflite", precision=precision)


def write_model(net: GraphBuilder) -> bytes:
    if net.channels_last:
        from edgemeter.formats.tflite.writer import write_tflite

        return write_tflite(net.graph())
    from edgemeter.formats.onnx.writer import write_onnx

    return write_onnx(net.graph())
