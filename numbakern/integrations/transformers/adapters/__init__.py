"""PEFT on a quantised model. It looks for float parameters, and would pass codes over."""
