"""From a model's files to a decoder's `Description`, with no transformers.

    GGUF file    ─┐
    safetensors  ─┼─  settings and `Tensors`  ─  family  ─  Description
    live module  ─┘

Settings and tensors go by transformers' names, whatever their source calls them.
"""
