"""Failures that the user can put right. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_MESSAGE = 1000
# torch raises RuntimeError on every device, so only its words tell.
_NO_MEMORY = ("out of memory", "can't allocate", "not enough memory", "bad_alloc", "bad allocation")


class InputError(ValueError):
    """Data, settings or a run folder cannot be used. The message names the cause."""

    def __init__(self, message: str) -> None:
        if len(message) > _LONGEST_MESSAGE:  # it quotes a cell or a line, which has any length
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]} ... {message[-half:]}"
        super().__init__(message)


class TrainingError(RuntimeError):
    """A run stopped before its last step."""


@contextmanager
def needs_memory(activity: str, advice: str) -> Iterator[None]:
    """Turn any library's failure to allocate into a MemoryError that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in _NO_MEMORY):
            raise
        raise MemoryError(f"out of memory while {activity}; {advice}") from error
