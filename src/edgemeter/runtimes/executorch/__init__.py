"""ExecuTorch. It is not driven, but the logs of `executor_runner` are read."""
