"""Each idea has one word, and each word one idea."""

import ast
from collections import defaultdict

from tests.docs import ROOT

# The agent library cannot import the server, so it has its own class for each of these ideas.
ON_BOTH_SIDES_OF_THE_WIRE = {"Budget", "Run", "Signal", "Unavailable"}


def test_no_two_classes_have_one_name():
    places = defaultdict(list)
    for path in (ROOT / "spanwatch").rglob("*.py"):
        module = path.relative_to(ROOT / "spanwatch")
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                agents_own = node.name in ON_BOTH_SIDES_OF_THE_WIRE and module.parts[0] == "agent"
                places[node.name, agents_own].append(str(module))
    assert {(name, side) for name in ON_BOTH_SIDES_OF_THE_WIRE for side in (True, False)} <= places.keys()
    assert {name: modules for (name, _), modules in places.items() if len(modules) > 1} == {}
