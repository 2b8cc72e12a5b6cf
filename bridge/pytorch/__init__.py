"""Live torch state: placements, collectives, and the state of models and optimizers."""
