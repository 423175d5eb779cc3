import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rieszreg."):
            yield node.module.split(".")[1]


def test_imports_follow_the_map_of_the_modules():
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    package = ROOT / "rieszreg"
    upward = [
        (str(path.relative_to(package)), imported)
        for path in set(package.rglob("*.py")) - {package / "__init__.py"}
        for imported in imported_modules(path)
        if order.index(imported) > order.index(path.relative_to(package).parts[0].split(".")[0])
    ]
    assert upward == []
