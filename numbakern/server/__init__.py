"""OpenAI's routes on an `Engine`. The server only translates requests and answers."""

try:
    from .app import Settings, serve
except ModuleNotFoundError as error:
    raise ImportError(f'serve needs {error.name}; pip install "numbakern[serve]"') from None

__all__ = ["Settings", "serve"]
