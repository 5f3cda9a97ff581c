"""The kinds of `State`, which several kinds of block share."""
