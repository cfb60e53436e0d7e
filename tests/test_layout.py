"""What keeps the source easy to find one's way in."""

import ast
import re
from collections import Counter

import tsbridge
from tests.support.harness import ROOT

MOST_MODULES = 21
SOURCE = sorted((ROOT / "tsbridge").rglob("*.py"))


def test_no_two_classes_share_a_name():
    nodes = [node for path in SOURCE for node in ast.parse(path.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_is_crowded():
    modules = [path for path in [*SOURCE, *(ROOT / "tests").rglob("*.py")] if path.name != "__init__.py"]
    assert [folder for folder, count in Counter(path.parent for path in modules).items() if count > MOST_MODULES] == []


def test_no_module_hides_a_name_of_the_api():
    assert {path.stem for path in (ROOT / "tsbridge").iterdir()}.isdisjoint(tsbridge.__all__)


def test_all_that_is_public_on_a_bridge_is_documented():
    documented = set(re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text()))
    assert {name for name in dir(tsbridge.Bridge) if not name.startswith("_")} - documented <= {"home", "forget_host"}
