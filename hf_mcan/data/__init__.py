"""Examples, regions and batches."""
