"""Megatron-core's `torch_dist` checkpoints: a DCP with flat keys, and the common state beside it or in it."""

# Keys of the whole state.
SCHEDULER = "scheduler"
ARGS = "args"  # the fields of the argparse.Namespace
OBJECTS = "objects"  # each ShardedObject, by its key
WRAPPER = "optim_wrapper"  # what Megatron's wrappers keep beside the optimizer, such as the loss scale
TRAIN_STATE = "train_state"
