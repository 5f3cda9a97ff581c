"""From an update rule in plain Python to formulas, by running it on symbols."""
