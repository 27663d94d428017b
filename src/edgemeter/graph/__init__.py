"""The Graph: one vocabulary for models of every format."""
