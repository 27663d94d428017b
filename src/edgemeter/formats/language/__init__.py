"""Language models that are stored as sizes and weights, with no ops: GGUF files and Hugging Face configs."""
