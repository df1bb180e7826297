"""What a user's type checker sees of the public API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import cubin_launcher as cl

pytest.importorskip("mypy")

# Reading the frameworks' own types would take minutes.
CONFIG = f"""
[mypy]
mypy_path = {Path(cl.__file__).parent.parent}
no_site_packages = True
ignore_missing_imports = True

[mypy-torch.*,triton.*]
follow_imports = skip
"""

PRELUDE = """
from pathlib import Path
import cubin_launcher as cl

@cl.jit
def bare(x: list[float], *, scale: int = 1) -> str: return ""

@cl.jit(graphs=True)
def graphed(x: list[float], *, scale: int = 1) -> str: return ""

cuda = cl.cuda_kernel(Path("scale.cu"), "scale")
loaded = cl.load_kernel(b"", "scale", signature="float* x")
triton = cl.triton_kernel(...)
library = cl.Library("ops")
"""

WRAPPER = "Function[[x: list[float], *, scale: int =], str]"
TYPES = {
    "bare": WRAPPER,
    "graphed": WRAPPER,
    "cl.jit(bare, graphs=True)": WRAPPER,
    "bare([1.0], scale=2)": "str",
    "graphed([1.0], scale=2)": "str",
    "bare.__wrapped__([1.0])": "str",
    "bare.trace_count": "int",
    "bare.explain()": "str",
    "bare.compile('sm_90', cl.TensorSpec((4,), 'float32'))": "list[Cubin]",
    "cuda[1, 32]": "Launcher",
    "cuda.compile('sm_90')": "Cubin",
    "cl.cuda_kernel('', 'k', dependent=True).num_regs": "int",
    "cl.cuda_kernel('', 'k', configs=[{'N': 1}], strided=[0])[len]": "Launcher",
    "cl.cuda_module('', ['k'])['k'].occupancy(32)": "int",
    "loaded.compile()": "Cubin",
    "triton[(1,)]": "Launcher",
    "triton.compile(None, 1, BLOCK=4)": "Cubin",
    "library.build('out', ['sm_80', 'sm_90'])": "Path",
}
ACCEPTED = [
    "cuda[1, 32](b'', 1.5)",
    "triton[(1,)](1, BLOCK=4)",
    "library.add('bare', bare, cl.TensorSpec((4,), 'float32'), scale=int)",
    "with cl.stream(0): pass",
]
MISTAKES = {
    "bare('text')": "arg-type",
    "graphed([1.0], scale='2')": "arg-type",
    "bare()": "call-arg",
    "graphed([1.0], other=2)": "call-arg",
    "cl.jit(graphs='yes')": "call-overload",
    "cuda.compile(90)": "arg-type",
    "triton.compile(90)": "arg-type",
    "library.add('bare', 3)": "arg-type",
    "library.build('out', tune='no')": "arg-type",
    "cl.stream('default')": "arg-type",
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What mypy says of each line of one program, with module names left out."""
    folder = tmp_path_factory.mktemp("types")
    lines = [*PRELUDE.splitlines(), *(f"reveal_type({text})" for text in TYPES)]
    lines += [*ACCEPTED, *MISTAKES]
    (folder / "program.py").write_text("\n".join(lines))
    (folder / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "checked 1 source file" in done.stdout, done.stdout + done.stderr
    messages = dict.fromkeys(lines, "")
    for number, message in re.findall(r"(?m)^program\.py:(\d+): (.*)", done.stdout):
        messages[lines[int(number) - 1]] += re.sub(r"\b(\w+\.)+(?=\w)", "", message)
    return messages


@pytest.mark.parametrize("expression", TYPES)
def test_expression_has_its_type(said, expression):
    assert said[f"reveal_type({expression})"] == f'note: Revealed type is "{TYPES[expression]}"'


def test_correct_use_is_accepted(said):
    assert {line: said[line] for line in (*PRELUDE.splitlines(), *ACCEPTED) if said[line]} == {}


@pytest.mark.parametrize("statement", MISTAKES)
def test_wrong_argument_is_reported(said, statement):
    assert f"[{MISTAKES[statement]}]" in said[statement]
