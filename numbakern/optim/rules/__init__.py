"""The optimizers: each file has an update rule, and the class that runs it."""
