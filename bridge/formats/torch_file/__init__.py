"""Files written by `torch.save`, alone or as a folder of shards."""
