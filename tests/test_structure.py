"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import importlib.util
import re

from processes import ROOT

ADAPTERS = {("native_callable", "frameworks")}


def test_each_layer_imports_only_from_those_above_it():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    cells = " ".join(re.findall(r"^\| (`[^|]*)\|", table, re.MULTILINE))
    layers = re.findall(r"`(\w+)(?:/|\.py)`", cells)

    def rank(name):
        return layers.index(name) if name in layers else -1

    upwards = set()
    for path in ROOT.glob("cubin_launcher/**/[a-z]*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        assert len(parts) == 2 or parts[1] in layers
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, ".".join(parts[:-1]))
                for name in (f"{module}.{alias.name}".split(".")[1] for alias in node.names):
                    upwards |= {(parts[1], name)} if rank(name) > rank(parts[1]) else set()
    assert upwards == ADAPTERS
