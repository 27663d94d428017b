"""Looking at TensorFlow graphs, and editing them."""
