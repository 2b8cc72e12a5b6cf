"""Rules, presets, optimizer slots and the planner. Imports neither torch nor JAX."""
