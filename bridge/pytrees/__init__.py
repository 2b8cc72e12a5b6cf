"""Live JAX arrays: their shardings, and the Flax and Optax structures around them."""
