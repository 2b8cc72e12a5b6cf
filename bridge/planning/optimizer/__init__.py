"""Plans optimizer state, by walking the table in `bridge.optimizers`.

There is one planner for each kind of move: `torch_to_optax`, `optax_to_torch`, and `torch_to_torch` (with `pairing`,
for states that are keyed by index). The first two convert their slots through the one `SlotConverter`, and all three
follow the model's rules through `SlotMover`.
"""
