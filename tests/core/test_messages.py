"""How errors fold, spell options and show names."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bridge.core.errors import BridgeError, Damaged, Problems, parsing
from bridge.core.globs import glob_for, matches
from bridge.core.remedies import Dialect, option, speaking
from bridge.core.text import folded_lines


@example({(0, 0), (1, 1)})
@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 3)), min_size=1))
def test_folded_names_match_exactly_what_was_folded(pairs):
    globs = folded_lines(f"layers.{n}.experts.{x}.w" for n, x in sorted(pairs))
    found = {(n, x) for n in range(13) for x in range(5) if matches(f"layers.{n}.experts.{x}.w", globs)}
    assert found == pairs


@given(st.text(min_size=1))
def test_the_glob_for_any_name_matches_it_and_can_be_typed(name):
    assert matches(name, [glob_for(name)]) and glob_for(name).isprintable()


def test_errors_fold_names_and_not_sizes():
    problems = Problems()
    for layer in range(32):
        problems.add(f"layers.{layer}.w", f"it is ({4 if layer else 8}, 2), at a rate of 0.5.")
    with pytest.raises(BridgeError) as caught:
        problems.raise_any()
    assert str(caught.value).splitlines()[1:] == [
        "  layers.0.w: it is (8, 2), at a rate of 0.5.",
        "  layers.{1..31}.w: it is (4, 2), at a rate of 0.5.",
    ]


def test_a_name_cannot_forge_a_line():
    assert str(BridgeError("a\nerror: forged\x1b[2J", "second")) == "a\\nerror: forged\\x1b[2J\nsecond"


@pytest.mark.parametrize(
    "dialect, expected",
    [
        (Dialect.PYTHON, "max_memory='1 GB'"),
        (Dialect.COMMAND, "--max-memory '1 GB'"),
        (Dialect.JOB_FILE, 'max_memory = "1 GB"'),
    ],
)
def test_an_option_is_spelled_for_the_caller(dialect, expected):
    with speaking(dialect):
        assert option("max_memory", "1 GB") == expected


@pytest.mark.parametrize("error, is_damage", [(EOFError(), True), (KeyError("a new field"), False)])
def test_only_a_decoders_error_is_damage(error, is_damage):
    with pytest.raises(BridgeError) as caught, parsing("file"):
        raise error
    assert isinstance(caught.value, Damaged) == is_damage == ("damaged" in str(caught.value))
