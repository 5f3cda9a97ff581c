"""What an optimizer keeps for a parameter: its dtypes, its rounding, and loading it."""
