"""The checkpoints of DeepSpeed: ZeRO's partitions, universal checkpoints, and those saved without ZeRO."""

from bridge.trainers.deepspeed.trainer import DeepSpeed

__all__ = ["DeepSpeed"]
