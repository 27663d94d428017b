"""Rewriting models, with each result run beside its original."""
