"""From a Graph to kernels, features and a latency; the predictor file."""
