"""The checkpoints of DeepSpeed: ZeRO's partitions, universal checkpoints, and those saved without ZeRO."""

from bridge.trainers.deepspeed.counters import counters_at, scheduler_count
from bridge.trainers.deepspeed.folders import is_save_folder
from bridge.trainers.deepspeed.saved import Saved, read_saved
from bridge.trainers.deepspeed.trainer import DeepSpeed

__all__ = ["DeepSpeed", "Saved", "counters_at", "is_save_folder", "read_saved", "scheduler_count"]
