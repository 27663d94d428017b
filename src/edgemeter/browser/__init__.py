"""What the static site runs, in a browser's Python."""
