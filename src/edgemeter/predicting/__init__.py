"""From models as users give them to their predictions, in one stream."""
