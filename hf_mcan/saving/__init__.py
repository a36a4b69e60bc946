"""A model's folder: loading it whole, replacing it whole, its history and its card."""
