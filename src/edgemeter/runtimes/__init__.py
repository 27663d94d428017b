"""Starting a runtime in a child process, and reading what it says."""
