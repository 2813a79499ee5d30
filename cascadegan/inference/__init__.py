"""Load a trained model and predict with it, without Lightning."""
