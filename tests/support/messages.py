"""What a call says, and the remedies in it."""

import ast
import re
import shlex
import warnings

import pytest

import bridge


def refusal(call, *args, **options):
    """The message of the error that the call must raise."""
    with pytest.raises(bridge.BridgeError) as caught:
        call(*args, **options)
    return str(caught.value)


def with_warnings(call, *args, **options):
    """The call's result, and all its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **options)
    return result, "\n".join(str(warning.message) for warning in caught if warning.category is UserWarning)


def suggested_excludes(message):
    """Every glob that a message in Python's spelling says to exclude."""
    found = [ast.literal_eval(text) for text in re.findall(r"""exclude=('[^']*'|"[^"]*"|\[.*?['"]\])""", message)]
    assert found, message
    return [glob for value in found for glob in ([value] if isinstance(value, str) else value)]


def suggested_flags(message):
    """Every --exclude of a command's message, as the shell would split it."""
    return shlex.split(" ".join(re.findall(r"--exclude '[^']*'", message)))
