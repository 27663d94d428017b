"""Edits of a Graph that make it faster: other sizes, fewer blocks and cheaper activations."""
