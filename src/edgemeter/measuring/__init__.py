"""From models as users give them to their measurements."""
