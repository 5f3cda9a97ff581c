"""Tensors that the converter may have put end to end, because they read the same input."""

from collections.abc import Mapping
from typing import Any

# All parts but the first have one size.
MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def find(name: str, rows: int, tensors: Mapping[str, Any]) -> tuple[str, slice] | None:
    """Which of a file's tensors holds the one of this name and so many rows, and where."""
    if name in tensors:
        return name, slice(None)
    for whole, parts in MERGED.items():
        for number, part in enumerate(parts):
            if (holder := name.replace(f".{part}.", f".{whole}.")) in tensors:
                start = number and tensors[holder].shape[0] - (len(parts) - number) * rows
                return holder, slice(max(start, 0), start + rows)
    return None
