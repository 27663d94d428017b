"""Quantizing a model, and judging the result."""
