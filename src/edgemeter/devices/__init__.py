"""Where models run: starting a process there, and reading the device's state."""
