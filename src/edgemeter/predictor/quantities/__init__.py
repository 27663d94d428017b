"""The models of the quantities other than time."""
