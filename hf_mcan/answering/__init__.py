"""From a saved model to answers and their explanations."""
