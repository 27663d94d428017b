"""Freezing TensorFlow graphs, and surgery on them."""
