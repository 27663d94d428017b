"""Files to Graph, and Graph to runnable probe models."""
