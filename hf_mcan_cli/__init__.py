"""The `hf-mcan` command: arguments and printing only.

It stands beside `hf_mcan` because importing that package registers its models, which imports torch, and `--help` should
not wait for it.
"""
