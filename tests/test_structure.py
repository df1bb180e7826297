"""Imports run one way, in the order of the table in docs/architecture.md, with no exception."""

import ast
import graphlib
import importlib.util
import re

from processes import ROOT

from cubin_launcher.shim.loader import native

PACKAGE = ROOT / "cubin_launcher"
# By dotted name. The package's own __init__.py is above all layers, and is named "".
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    .removesuffix("__init__")
    .strip("."): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """The package's modules that it imports anywhere, inside functions too."""
    package = ".".join(MODULES[module].relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in (name for name in names if name.startswith("cubin_launcher")):
            inner = name.partition(".")[2]
            yield inner if inner in MODULES else inner.rpartition(".")[0]


def test_no_import_cycle():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).prepare()


def test_each_layer_imports_only_from_those_before_it():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("`csrc/` |")[0]
    cells = " ".join(re.findall(r"^\| (`[^|]*)\|", table, re.MULTILINE))
    layers = [name.replace("/", ".") for name in re.findall(r"`([\w/]+?)(?:/|\.py)`", cells)]
    assert set(layers) <= set(MODULES)

    def rank(module):
        """That of the longest name in the table that covers the module."""
        covering = [layer for layer in layers if f"{module}.".startswith(f"{layer}.")]
        return layers.index(max(covering, key=len)) if module else len(layers)

    pairs = [(module, other) for module in MODULES for other in imports_of(module)]
    assert len(pairs) > len(MODULES)
    assert [(module, other) for module, other in pairs if rank(other) > rank(module)] == []


def test_only_compat_uses_private_names_of_torch_and_triton():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\._[A-Za-z]")
    users = {
        name.split(".")[0] for name, path in MODULES.items() if private.search(path.read_text())
    }
    assert users == {"compat"}


def test_stub_lists_what_the_shim_has():
    stub = (PACKAGE / "shim/extension.pyi").read_text()
    entry, _, exports, shim = (
        {
            name
            for line in re.findall(r"(?m)^    (?:def \w+|\w+:|[\w =]+= )", part)
            for name in re.findall(r"\w+", line)
        }
        - {"def", "__init__", "__call__"}
        for part in stub.split("\nclass ")[1:]
    )
    assert shim == {name for name in vars(native()) if not name.startswith("_")}
    assert entry == {name for name in vars(native().Entry) if not name.startswith("_")}
    sources = "".join(path.read_text() for path in ROOT.glob("csrc/python/*.cc"))
    assert exports == set(re.findall(r"EXPORT_TYPED_FUNC\((\w+)", sources))
