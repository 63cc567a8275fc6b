"""The public surface is a promise: a change to it must be seen, and every name is documented."""

import runpy
from pathlib import Path

import pytest

from onnx_helpers import oh
from onnx_helpers.cli.arguments import parser

DOCS = Path(__file__).parents[1] / "docs"
generate = runpy.run_path(str(DOCS / "generate.py"))
ENTRIES = [entry for name in oh.__all__ for entry in generate["entries"](name)]


def surface():
    yield from (title for title, _ in ENTRIES)
    yield from (f"oh.rules.{rule.name}" for rule in oh.rules)
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        for action in command._actions[1:]:
            yield from (f"onnx-helpers {name} {word}" for word in action.option_strings or [action.dest])


def test_the_names_and_signatures_are_the_promised_ones():
    promised = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(surface()) == promised


def test_every_public_name_has_an_example():
    shown_by_their_class = ("oh.Value.", "oh.Node.")
    assert [title for title, doc in ENTRIES if ">>>" not in doc and not title.startswith(shown_by_their_class)] == []


@pytest.mark.parametrize("file", generate["PAGES"])
def test_a_generated_page_is_current(file):
    assert (DOCS / file).read_text(encoding="utf-8") == generate["PAGES"][file](), "run: python docs/generate.py"
