"""Errors, safe writing, escaping, devices and processes: nothing about VQA."""
