"""Live torch state: its shards, the collectives that move them, and the state of models and optimizers."""
