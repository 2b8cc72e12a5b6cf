"""What needs both frameworks: DTensor and jax.Array, inferred rules, Optax transformations, the DCP plug-ins."""
