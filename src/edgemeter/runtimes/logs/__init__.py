"""What the parsers of all tools' output share."""
