"""A model's weights as .npy files."""
