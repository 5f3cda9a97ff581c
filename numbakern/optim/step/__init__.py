"""Taking a step: check the tensors, sort them into batches, and run the kernels."""
