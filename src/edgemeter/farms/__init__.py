"""Sharing work among several devices, or over Ray."""
