"""The public functions. They join the packages below."""
