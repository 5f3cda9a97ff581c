"""The boundary with torch: checked addresses of tensors, threads and scratch memory. Internal."""
