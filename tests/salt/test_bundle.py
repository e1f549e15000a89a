"""The one file that `broker salt engine` prints. The tests with real masters run it."""

import ast
import subprocess
import sys
from collections import Counter

from broker.salt import bundle


def top_level_names(text):
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield node.targets[0].id


def test_it_holds_every_module_and_no_name_hides_another():
    names = Counter(top_level_names(bundle.engine()))
    modules = [path.read_text() for path in bundle.FOLDER.glob("*.py")]
    assert names == Counter(name for text in modules for name in top_level_names(text))
    assert names["start"] == max(names.values()) == 1


def test_it_needs_only_the_standard_library_of_python_3_10(tmp_path):
    file = tmp_path / "bootstrap_broker.py"
    file.write_text(bundle.engine())
    subprocess.run([sys.executable, "-I", "-S", file], check=True)
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F"]
    subprocess.run([*ruff, "--target-version", "py310", file], check=True)
