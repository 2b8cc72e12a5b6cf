"""Checkpoint formats: a reader and a writer each, in a registry. Nothing here imports torch, JAX or Orbax."""
