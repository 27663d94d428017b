"""The Predictor, and predicting streams of models: here, or in worker processes."""
