"""The four formats, a reader and a writer each. Nothing here imports torch, JAX or Orbax."""
