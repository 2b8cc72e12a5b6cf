"""The training libraries whose folders are known."""

from bridge.trainers.base import Trainer
from bridge.trainers.deepspeed import DeepSpeed
from bridge.trainers.hugging_face import HuggingFace

_TRAINERS: list[Trainer] = [DeepSpeed(), HuggingFace()]


def register(trainer: Trainer) -> None:
    """Add a trainer. They are asked in the order of registration."""
    _TRAINERS.append(trainer)


def trainers() -> tuple[Trainer, ...]:
    """Every trainer."""
    return tuple(_TRAINERS)
