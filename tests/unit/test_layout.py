"""The rules of the source tree that import-linter cannot check."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = [*ROOT.glob("metadata_proxy/**/*.py"), *ROOT.glob("reporter/*.py")]


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name.lstrip("_")
        for path in SOURCE
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert "Port" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_every_package_says_what_it_may_import():
    packages = [path for path in SOURCE if path.name == "__init__.py"]
    assert ROOT / "reporter/__init__.py" in packages
    docs = {path.parent: ast.get_docstring(ast.parse(path.read_text())) for path in packages}
    assert [folder for folder, doc in docs.items() if "import" not in (doc or "")] == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "docs" / page).read_text())
    assert named
    roots = ROOT, ROOT / "metadata_proxy"
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
