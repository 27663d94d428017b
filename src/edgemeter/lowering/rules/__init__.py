"""What runtimes and converters do to a model's ops, as rows of one table."""
