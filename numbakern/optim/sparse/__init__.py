"""Sparse gradients: finding the lookups of each row, summing them, and updating those rows."""
