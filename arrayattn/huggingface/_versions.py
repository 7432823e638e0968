"""Which releases of Transformers we can serve. It is checked on first use, never at import."""

from functools import cache

import transformers
from packaging.version import Version

from arrayattn._support.optional import MissingExtraError
from arrayattn.huggingface._patterns import reads_closures

TESTED = (5, 27)  # pyproject.toml bounds the extra to it


@cache
def require_supported() -> None:
    """A later release is served for as long as its masks are built as the tested one's are."""
    if Version(transformers.__version__).release < TESTED:
        fault = "is too old"
    elif not reads_closures():
        fault = "builds its masks in another way"
    else:
        return
    supported = ".".join(map(str, TESTED))
    raise MissingExtraError(
        f"arrayattn supports Transformers {supported}, and {transformers.__version__} {fault}: "
        f'run pip install "transformers=={supported}.*"',
        name="transformers",
    )
