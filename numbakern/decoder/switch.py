"""The one switch that keeps transformers models off the native decoder."""

import os

_OFF, _ON = ("0", "off", "false", "no"), ("", "1", "on", "true", "yes")
_setting = os.environ.get("NUMBAKERN_DECODER", "").strip().lower()
if _setting not in _OFF + _ON:
    raise ValueError(f"NUMBAKERN_DECODER is {_setting!r}; use 0 or 1")
_is_enabled = _setting in _ON


def set_enabled(enabled: bool) -> None:
    """With False, every model runs through its own modules. NUMBAKERN_DECODER=0 starts it so."""
    global _is_enabled
    _is_enabled = bool(enabled)


def is_enabled() -> bool:
    return _is_enabled
