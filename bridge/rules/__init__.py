"""The statements that map a torch model to a JAX model, and how they bind to tensors."""
