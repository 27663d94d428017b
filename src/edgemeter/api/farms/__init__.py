"""Sharing work among several devices, or over a Ray cluster."""
