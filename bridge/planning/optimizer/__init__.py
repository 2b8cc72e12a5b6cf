"""Optimizer state: torch's forms, Optax's, and the way from each to the other."""
