"""From examples to a saved model."""
