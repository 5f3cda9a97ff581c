"""Real text that needs no download: the Python language reference, prose with code in it."""

from pydoc_data.topics import topics

import torch


def tokens(tokenizer, rows: int, length: int) -> torch.Tensor:
    text = "\n".join(dict.fromkeys(topics.values()))[: 8 * rows * length]
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"][: rows * length]).view(
        rows, length
    )
