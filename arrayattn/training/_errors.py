"""Failures that the user can put right. The command line prints them without a traceback."""


class InputError(ValueError):
    """Data, settings or a run folder cannot be used. The message names the cause."""


class TrainingError(RuntimeError):
    """A run stopped before its last step."""
