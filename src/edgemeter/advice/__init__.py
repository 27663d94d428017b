"""Searching for changes that bring a model within a budget."""
