"""From a Graph to the kernels that a runtime runs."""
