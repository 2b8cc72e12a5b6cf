"""PyTorch Distributed Checkpoint: a pickled `.metadata`, and `.distcp` files of torch.save items."""

NAME = "dcp"
METADATA = ".metadata"
CLASSES = "torch.distributed.checkpoint.metadata"
STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
VALUES = "__0_0.distcp"  # where our writer puts the values that are pickled whole
