"""The package's folders form layers, and imports point down."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxbreg"
MODULES = {
    path.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}

# The three loose modules import nothing of jaxbreg, so any room may use them.
LAYERS = [
    *("extras", "atomic", "config"),
    *("core/numerics", "core", "batch", "theory"),
    *("data", "estimators", "tables", "plots", "saving", "studies", "cli"),
]


def layer(module):
    return next(i for i, name in enumerate(LAYERS) if f"{module}/".startswith(f"{name}/"))


def imported(tree):
    """The paths that a module imports, also inside functions. The whole package, "", is on top."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "A relative import would escape this test."
            for alias in node.names:
                top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if top == "jaxbreg" and parts != ["__version__"]:
                    yield "/".join(parts)


@pytest.mark.parametrize("room", LAYERS)
def test_imports_point_down(room):
    level = LAYERS.index(room)
    inside = [name for name in MODULES if not name.startswith("_") and layer(name) == level]
    assert inside
    upward = [
        (name, target)
        for name in inside
        for target in imported(MODULES[name])
        if (layer(target) if target else len(LAYERS) - 1) > level
    ]
    assert upward == []


def test_no_class_name_is_used_twice():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
