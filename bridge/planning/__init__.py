"""The planner, which turns one tree of lazy tensors into another. Imports neither torch nor JAX."""
