"""What a tensor was in its own framework, so that it can become the same again."""

from dataclasses import dataclass
from typing import ClassVar

_KEY_PREFIX = "key:"


@dataclass(frozen=True, slots=True)
class Role:
    """A plain tensor, a `torch.nn.Parameter`, a NumPy array, or the data of a typed JAX PRNG key."""

    kind: str
    key_impl: str | None = None  # of a PRNG key, such as "threefry2x32"

    TENSOR: ClassVar["Role"]
    PARAMETER: ClassVar["Role"]
    NUMPY: ClassVar["Role"]

    @classmethod
    def prng_key(cls, impl: str) -> "Role":
        """The role of the data of a key from the PRNG implementation of this name."""
        return cls("key", impl)

    @property
    def is_key(self) -> bool:
        """Whether the tensor is the data of a PRNG key."""
        return self.key_impl is not None

    def encode(self) -> str:
        """The text that bridge.json stores: "tensor", "parameter", "numpy" or "key:<impl>"."""
        return f"{_KEY_PREFIX}{self.key_impl}" if self.is_key else self.kind

    @classmethod
    def decode(cls, text: str) -> "Role":
        """The inverse of `encode`."""
        if text.startswith(_KEY_PREFIX):
            return cls.prng_key(text.removeprefix(_KEY_PREFIX))
        return cls(text)


Role.TENSOR = Role("tensor")
Role.PARAMETER = Role("parameter")
Role.NUMPY = Role("numpy")
