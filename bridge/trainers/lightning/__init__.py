"""Lightning's checkpoints: one .ckpt file, or a folder of DCP with meta.pt."""

VERSION = "pytorch-lightning_version"  # the key that marks them
LOOPS = "loops"
SCHEDULER = "scheduler"  # in the whole state: one scheduler's dict, or a list of several
AVERAGE = "averaged_model"  # of the WeightAveraging callback
