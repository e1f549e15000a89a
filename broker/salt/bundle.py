"""Joins the engine's modules into the one file that a Salt master loads."""

import ast
from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).with_name("engine")
# Each may import only from those before it. They share one namespace in the file.
MODULES = """
    common rules ledger facts salt_calls key_files options client threads
    refresh highstates minions main
"""


def engine() -> str:
    imports: dict[str, set[str]] = defaultdict(set)  # names by module; "" for plain imports
    sections = []
    for name in MODULES.split():
        text = (FOLDER / f"{name}.py").read_text()
        tree = ast.parse(text)
        found = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in found:
            imports[getattr(node, "module", "")].update(alias.name for alias in node.names)
        code = "\n".join(text.splitlines()[found[-1].end_lineno :]).strip()
        sections.append(f"# {name}: {ast.get_docstring(tree)}\n\n\n{code}\n")
    head = [f"import {name}\n" for name in sorted(imports.pop(""))] + [
        f"from {module} import {', '.join(sorted(names))}\n"
        for module, names in sorted(imports.items())
        if not module.startswith("broker.")
    ]
    return "\n\n".join([(FOLDER / "__init__.py").read_text() + "\n" + "".join(head), *sections])


def pillar() -> str:
    return FOLDER.with_name("pillar.py").read_text()


def installer() -> str:
    return FOLDER.with_name("installer.py").read_text()
