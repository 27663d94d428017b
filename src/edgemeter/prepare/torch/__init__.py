"""Loading and converting PyTorch's programs."""
