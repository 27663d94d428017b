"""The public functions. They join the rooms below."""
