"""GGUF files, which are llama.cpp's: their settings, tokenizer and weights."""
