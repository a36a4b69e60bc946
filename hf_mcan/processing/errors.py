"""The error for a user's mistake. It is here so that a checkpoint's copy of the processor has it too."""


class InputError(ValueError):
    """Something is wrong with what the user gave. The message says what, and how to put it right."""
