"""Checkpoints of mcan-vqa and OpenVQA to whole models."""
