"""Generating the small models that a build times."""
