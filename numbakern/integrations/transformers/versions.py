"""Refusing a transformers whose loading interfaces are not those that this package is built on."""

OLDEST, TOO_NEW = (5, 13), (6, 0)
_WANTED = f"transformers>={OLDEST[0]}.{OLDEST[1]},<{TOO_NEW[0]}"


def check(version: str) -> None:
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) < TOO_NEW:
        raise ImportError(f"numbakern found transformers {version}; run: pip install '{_WANTED}'")


try:
    import transformers
except ModuleNotFoundError as error:
    raise ImportError(f"this needs transformers; run: pip install '{_WANTED}' gguf") from error
check(transformers.__version__)
