"""Changes to a float model that keep its outputs, and make it round better."""
