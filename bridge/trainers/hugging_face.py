"""The folders of the Hugging Face Trainer and of accelerate."""

import re

from bridge.trainers.base import Trainer

_SIDE_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)(_\d+)?\.\w+")


class HuggingFace(Trainer):
    """Knows the files that lie beside the weights, so that one of them is never taken for the model."""

    name = "transformers"

    def is_side_file(self, name: str) -> bool:
        """The optimizer, the scheduler, the loss scaler, the random states and the arguments."""
        return bool(_SIDE_FILE.fullmatch(name))
