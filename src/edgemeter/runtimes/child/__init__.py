"""What runs in the child process that holds a runtime.

This folder is copied to boards whole, with a runtime's `worker` module. Each needs only Python 3.8, NumPy and the
runtime, and imports nothing else of ours.
"""
