"""Setup, Measurement, statistics, errors and stored files."""
