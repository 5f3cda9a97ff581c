"""Folders of safetensors files, read where they lie."""
