"""What every layer builds on: trees, boxes, dtypes, lazy tensors, ranks and errors. Imports neither torch nor JAX."""
