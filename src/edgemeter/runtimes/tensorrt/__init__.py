"""TensorRT. It is not driven, but the logs of `trtexec` are read."""
