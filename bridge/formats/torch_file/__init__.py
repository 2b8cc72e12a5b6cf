"""Files written by `torch.save`, alone or as a folder of shards."""

NAME = "torch"
SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
