"""The models' own error for a user's mistake. They cannot import the package's, as a checkpoint carries them alone."""


class ModelInputError(ValueError):
    """A model or its pipeline cannot take what it was given."""
