"""The source keeps the shape that CONTRIBUTING.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in (ROOT / "rieszreg").rglob("*.py")
    if path != ROOT / "rieszreg" / "__init__.py"
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rieszreg."):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def classes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_imports_follow_the_map_of_the_modules():
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    upward = [
        (module, imported)
        for module, tree in TREES.items()
        for imported in imports(tree)
        if order.index(imported.split(".")[1]) > order.index(module.split(".")[1])
    ]
    assert upward == []


def test_no_files_import_each_other():
    graph = {module: set(imports(tree)) & set(TREES) for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_name_stands_for_two_classes():
    names = Counter(node.name for tree in TREES.values() for node in classes(tree))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_functionals_know_the_kinds_of_estimand():
    bases = {c.name: {ast.unparse(b) for b in c.bases} for t in TREES.values() for c in classes(t)}
    kinds = {"Estimand"}
    for _ in bases:
        kinds |= {name for name, own in bases.items() if own & kinds}
    assert len(kinds) > 5
    outside = (tree for module, tree in TREES.items() if ".functionals." not in module)
    bases_of_all = {c.name for m, t in TREES.items() if ".estimand." in m for c in classes(t)}
    used = {name.rpartition(".")[2] for tree in outside for name in imports(tree)}
    assert used & kinds <= bases_of_all
    beyond = (t for m, t in TREES.items() if ".functionals." not in m and ".estimand." not in m)
    assert {n.rpartition(".")[2] for t in beyond for n in imports(t)} & kinds == {"Estimand"}
