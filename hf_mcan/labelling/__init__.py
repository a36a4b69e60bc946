"""From few or no labels: a teacher answers, and a person corrects."""
