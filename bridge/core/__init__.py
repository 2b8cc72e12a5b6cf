"""Traversal, boxes, dtypes, lazy tensors and the executor. Imports neither torch nor JAX."""
