"""What is known of each optimizer, in torch and in Optax. Nothing here imports a framework or needs a plan.

`algorithms` is the table, with one entry for each optimizer. `algorithm` and `slots` define what an entry holds.
`torch_form` and `optax_form` read the structure of a state, `hyperparameters` pairs the settings of the two sides, and
`schedulers` does the arithmetic of torch's learning-rate schedulers.
"""
