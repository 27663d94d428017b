"""GraphDefs, SavedModels, checkpoints and Keras models."""
