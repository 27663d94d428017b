"""nn-Meter's IR, alone or as JSON Lines."""
