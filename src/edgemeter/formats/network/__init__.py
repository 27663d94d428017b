"""Networks that are described layer by layer, with no file and no framework."""
