"""From timings to cost models."""
