"""Scores, predictions and submissions."""
