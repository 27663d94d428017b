"""A builder's Graph to a runnable file of either format."""

from edgemeter.graph.builder import Net


def new_net(model_format: str, precision: str = "float32") -> Net:
    return Net(channels_last=model_format == "tflite", precision=precision)


def write_net(net: Net) -> bytes:
    if net.channels_last:
        from edgemeter.formats.tflite_writer import write_tflite

        return write_tflite(net.graph())
    from edgemeter.formats.onnx_writer import write_onnx

    return write_onnx(net.graph())
