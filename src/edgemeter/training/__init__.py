"""Probes, the journal, fitting and scoring."""
