"""Loading, editing and quantizing TFLite files."""
