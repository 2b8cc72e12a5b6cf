"""Takes the remedies out of a message, as a user who copies them would."""

import ast
import re
import warnings
from contextlib import contextmanager

import pytest

import bridge

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


def refusal(call, *args, **options):
    with pytest.raises(bridge.BridgeError) as caught:
        call(*args, **options)
    return str(caught.value)


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def statements(text, kind):
    """Each `kind(...)` in `text`, evaluated."""
    inside = rf"""(?:{_STRING}|[^()"'])"""
    found = re.findall(rf"\b{kind}\((?:{inside}|\({inside}*\))*\)", text)
    assert found, text
    return [eval(code, {kind: getattr(bridge, kind)}) for code in dict.fromkeys(found)]


def values(text, name):
    """The values of each `name=...` in `text`, in one list."""
    found = [ast.literal_eval(code) for code in re.findall(rf"\b{name}=({_STRING}|\[(?:{_STRING}|, )*\])", text)]
    assert found, text
    return [value for one in found for value in (one if isinstance(one, list) else [one])]


def flags(text, name):
    """Each `--name VALUE` in `text`, as it would be pasted into a shell."""
    found = re.findall(rf"--{name} '[^']*'", text)
    assert found, text
    return " ".join(dict.fromkeys(found))
