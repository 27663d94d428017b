"""ncnn's text `.param` files."""
