"""The time that importing the package adds to importing NumPy."""


def timeraw_import() -> tuple[str, str]:
    return "import arrayattn", "import numpy"
