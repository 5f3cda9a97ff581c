"""The one error that a bad or unsupported file raises."""

from pathlib import Path


class GGUFError(ValueError):
    """A GGUF file that cannot be run. The message has the file, the cause and the remedy."""


def damaged(path: Path, cause: str) -> GGUFError:
    return GGUFError(f"{path} is cut or damaged: {cause}. Fetch or convert it again")


def unsupported(
    path: Path, cause: str, remedy: str = "Load the original model instead"
) -> GGUFError:
    return GGUFError(f"{path} is not supported: {cause}. {remedy}")
