"""Folders of safetensors files, in float or as we or others have quantised them, read in place."""
