"""The training libraries whose folders are known."""

from typing import Any

from bridge.storage.store import Location
from bridge.trainers.base import Trainer
from bridge.trainers.deepspeed import DeepSpeed
from bridge.trainers.hugging_face.accelerate import Accelerate
from bridge.trainers.hugging_face.trainer import Transformers
from bridge.trainers.lightning.trainer import Lightning
from bridge.trainers.megatron.trainer import Megatron
from bridge.trainers.peft.trainer import Peft

# They are asked in this order.
_TRAINERS: tuple[Trainer, ...] = (
    Transformers(),
    Accelerate(),  # before DeepSpeed, whose folder it may hold
    DeepSpeed(),
    Peft(),
    Lightning(),
    Megatron(),
)


def trainers() -> tuple[Trainer, ...]:
    """Every trainer."""
    return _TRAINERS


def trainer_of(location: Location) -> Trainer | None:
    """The first trainer that recognises this file or folder as its own."""
    return next((trainer for trainer in _TRAINERS if trainer.recognises(location)), None)


def named(name: str | None) -> Trainer | None:
    """The trainer of this name, if there is one."""
    return next((trainer for trainer in _TRAINERS if trainer.name == name), None)


def steps_in(tree: Any) -> int | None:
    """The steps that a trainer has counted in this state, if it is a trainer's."""
    counts = (trainer.steps_in(tree) for trainer in _TRAINERS)
    return next((count for count in counts if count is not None), None)
