"""The layouts in which questions are stored, and a reader for each."""
