"""Converting to ExecuTorch programs."""
