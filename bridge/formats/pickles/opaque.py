"""Carries the objects that are not on the allow-list, by writing their inert records back as a pickle."""

import pickle
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from bridge.core.tensor import LazyTensor
from bridge.core.tree import walk
from bridge.core.values import Opaque, Refused
from bridge.formats.pickles.emit import atom
from bridge.formats.pickles.inert import Record

_ATOMS = (str, int, float, type(None))
_TENSOR_MAKERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_FIRST_MEMO = 256  # the pickles of single values, which ours are put together from, use the lowest places


@dataclass(frozen=True, repr=False)
class Unopened(Refused):
    """An entry that is, or holds, an object of an unknown class. It is refused, unless its tree is `carried`.

    Attributes:
        node: What the pickle has for it, as `inert.load` gave it. A `Record` shows its `args` and its `fields`.
        interpret: Gives the value that a part of `node` stands for.
    """

    node: Any = field(compare=False)
    interpret: Callable[[Any], Any] = field(compare=False)

    def opaque(self) -> Opaque | Refused:
        """The entry as it is carried, or the reason why it cannot be."""
        pickler = _RecordPickler(self.interpret)
        try:
            pickler.put(self.node)
        except _CannotCarry as error:
            return Refused(f"{self.reason}, and cannot be carried unopened: a part of it {error}")
        except RecursionError:
            return Refused(f"{self.reason}, and is nested too deep to be carried unopened")
        name = getattr(self.node, "name", type(self.node).__name__)
        return Opaque(name, pickler.parts())


def carried(tree: Any) -> Any:
    """`tree`, with each unknown object carried and not refused."""
    return walk(lambda _, leaf: leaf.opaque() if isinstance(leaf, Unopened) else leaf, tree)


class _CannotCarry(Exception):
    """Its text continues a sentence about a part of the object."""


class _RecordPickler:
    """Writes records as the calls that they stand for. What they share stays shared, and may contain itself.

    Reading its output and writing that again gives the same bytes, so that two objects can be compared unopened.
    """

    def __init__(self, interpret: Callable[[Any], Any]) -> None:
        self._interpret = interpret
        self._done: list[bytes | LazyTensor] = []
        self._out = bytearray()
        self._memo: dict[int, tuple[int, Any]] = {}  # by a node's id: its place, and the node, which keeps that id

    def parts(self) -> tuple[bytes | LazyTensor, ...]:
        """All that was put."""
        return (*self._done, bytes(self._out))

    def put(self, node: Any) -> None:
        """Append the opcodes that leave `node` on the unpickler's stack."""
        if isinstance(node, _ATOMS):
            self._out += atom(node)
        elif id(node) in self._memo:
            place, _ = self._memo[id(node)]
            self._out += pickle.LONG_BINGET + struct.pack("<I", place)
        elif isinstance(node, Record):
            self._put_record(node)
        elif isinstance(node, type) and issubclass(node, Record):
            self._put_global(*node.spelling)
        else:
            self._put_builtin(node)

    def _put_all(self, nodes: Iterable[Any], opcode: bytes) -> None:
        self._out += pickle.MARK
        for node in nodes:
            self.put(node)
        self._out += opcode

    def _remember(self, node: Any) -> None:
        place = _FIRST_MEMO + len(self._memo)
        self._memo[id(node)] = place, node
        self._out += pickle.LONG_BINPUT + struct.pack("<I", place)

    def _put_builtin(self, node: Any) -> None:
        if isinstance(node, list):
            self._out += pickle.EMPTY_LIST
            self._remember(node)
            self._put_all(node, pickle.APPENDS)
        elif isinstance(node, dict):
            self._out += pickle.EMPTY_DICT
            self._remember(node)
            self._put_all(chain.from_iterable(node.items()), pickle.SETITEMS)
        elif isinstance(node, tuple):
            self._put_all(node, pickle.TUPLE)
            if id(node) not in self._memo:  # it is, if it contains itself
                self._remember(node)
        else:
            module, name, args = _call_for(node)
            self._put_global(module, name)
            self._put_all(args, pickle.TUPLE)
            self._out += pickle.REDUCE
            self._remember(node)

    def _put_global(self, owner: Any, name: str) -> None:
        """Protocol 2 reaches a nested class, or a method, through `getattr`."""
        if isinstance(owner, Record) and not name:
            self.put(owner)
            return
        if isinstance(owner, str) and "." not in name:
            if "\n" in owner + name:
                raise _CannotCarry("has a line break in the name of its class")
            self._out += pickle.GLOBAL + f"{owner}\n{name}\n".encode()
            return
        self._put_global("builtins", "getattr")
        if isinstance(owner, str):
            outer, _, name = name.rpartition(".")
            self._put_global(owner, outer)
        else:
            self.put(owner)
        self.put(name)
        self._out += pickle.TUPLE2 + pickle.REDUCE

    def _put_record(self, record: Record) -> None:
        if record.name in _TENSOR_MAKERS:
            self._put_tensor(record)
            return
        self._put_global(*record.spelling)
        self._put_all(record.args, pickle.TUPLE)
        if record.keywords:
            self.put(record.keywords)
            self._out += pickle.NEWOBJ_EX
        else:
            self._out += pickle.REDUCE if record.called else pickle.NEWOBJ
        self._remember(record)
        if record.items:
            self._put_all(record.items, pickle.APPENDS)
        if record.pairs:
            self._put_all(chain.from_iterable(record.pairs), pickle.SETITEMS)
        if record.state is not None:
            self.put(record.state)
            self._out += pickle.BUILD

    def _put_tensor(self, record: Record) -> None:
        tensor = self._interpret(record)
        if isinstance(tensor, Refused):
            raise _CannotCarry(tensor.reason)
        self._done += [bytes(self._out), tensor]
        self._out = bytearray()
        self._remember(record)


def _call_for(node: Any) -> tuple[str, str, tuple]:
    """How protocol 2 makes a value that later ones have an opcode for: a module, a function, and its arguments."""
    if isinstance(node, bytes):
        return "_codecs", "encode", (node.decode("latin-1"), "latin1")
    if isinstance(node, bytearray):
        return "builtins", "bytearray", (bytes(node),)
    if isinstance(node, set | frozenset):
        return "builtins", type(node).__name__, (list(node),)
    raise _CannotCarry("is a bare storage")
