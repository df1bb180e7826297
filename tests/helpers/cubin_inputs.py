"""Each thing that can change a CUBIN, as a case that is compiled before and after the change.

A case takes a step and lays out the working directory for it. It returns the CUBIN.
"""

import hashlib
import importlib
import multiprocessing
import os
import random
import runpy
import shutil
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import triton

import cubin_launcher as cl
from cubin_launcher.compat import triton_api
from cubin_launcher.kernels import nvrtc_compiler

HEAD = "import collections, os, triton, triton.language as tl\n"
STEP = "@triton.jit\ndef step(v):\n    return v * {n}\n"
EXTERN = 'target triple = "nvptx64-nvidia-cuda"\ndefine float @f(float %v) {{\n'
EXTERN += "%r = fmul float %v, {n}.0\nret float %r\n}}\n"
EXTERN_CALL = """
@tl.core.extern
def f(v, _semantic=None):
    types = {{(tl.float32,): ("f", tl.float32)}}
    return tl.core.extern_elementwise("", "", [v], types, is_pure=True, _semantic=_semantic)
"""


class Step(NamedTuple):
    is_changed: bool
    n: int  # Differs between the two steps.


def write(name, text):
    """Leaves an equal file alone, because ptxas 12 puts a source's time stamp in the CUBIN."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.is_file() and path.read_text() == text):
        path.write_text(text)
    return str(path.absolute())


def compile_triton(value="v * 3 + v / 7", argument=None, file="kernel.py", **options):
    body = f"    v = tl.load(x)\n    tl.store(y, {value})\n"
    annotation = options.pop("annotation", ": tl.constexpr")
    text = f"{HEAD}import lib\n@triton.jit\ndef k(x, y, A{annotation}):\n{body}"
    write("lib.py", Path("lib.py").read_text() if Path("lib.py").exists() else "")
    scope = runpy.run_path(write(file, text))
    spec, argument = cl.TensorSpec((4,), "float32"), argument and argument(scope["lib"])
    return cl.triton_kernel(scope["k"]).compile("sm_90", spec, spec, argument, **options)


def in_lib(text, value, argument=None, **options):
    """The kernel's own file stays the same, and a module that it imports changes."""

    def case(step):
        write("lib.py", HEAD + textwrap.dedent(text).format(n=step.n))
        os.environ["FACTOR"] = str(step.n)
        return compile_triton(value, argument, **options)

    return case


def with_variable(name, value):
    def case(step):
        os.environ.update({name: value} if step.is_changed else {})
        return compile_triton()

    return case


def with_knob(step):
    triton.knobs.propagate_env = False
    triton.knobs.compilation.disable_line_info = step.is_changed
    return compile_triton()


def with_extern_library(step):
    write("lib.py", HEAD + EXTERN_CALL.format())
    return compile_triton("lib.f(v)", extern_libs={"f": write("f.ll", EXTERN.format(n=step.n))})


def with_assembler(step):
    """One path and one version, but other flags."""
    real, flag = triton_api.assembler(90), "-O0" if step.is_changed else ""
    os.chmod(path := write("ptxas", f'#!/bin/sh\nexec "{real}" {flag} "$@"\n'), 0o755)
    os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = path
    return compile_triton()


def with_assembler_options_file(step):
    path = write("flags", "-O0" if step.is_changed else "-O3")
    return compile_triton(ptx_options=f"--options-file {path}")


def times(n, ptx):
    """Another factor in the place of 3."""
    assert "0f40400000" in ptx
    return ptx.replace("0f40400000", f"0f4{n:03X}0000")


def with_hook(step):
    """The key that it declares does not change."""

    def hook(backend=None, stages=None, *_):
        if backend is None:
            return "key", "hash"
        make = stages["ptx"]
        stages["ptx"] = lambda *args: times(step.n, make(*args))
        return None

    triton.knobs.runtime.add_stages_inspection_hook = hook
    return compile_triton()


def with_patched_backend(step):
    backend = type(triton_api._backend(90))
    make = backend.make_ptx
    if step.is_changed:
        backend.make_ptx = lambda *args: times(step.n, make(*args))
    return compile_triton()


def with_ir_override(step):
    ptx = compile_triton().path.with_suffix(".ptx").read_text()
    cubin = compile_triton(ir_override=write("other.ptx", times(step.n, ptx)))
    assert cubin.details["written"] == [True, True]  # The IR no longer tells.
    return cubin


def with_override_folder(step):
    """As Triton's manual has it: dump the stages, and edit one."""
    compile_triton()
    shutil.rmtree("stages", ignore_errors=True)
    triton.knobs.cache.dump_dir = triton.knobs.cache.override_dir = os.path.abspath("stages")
    triton.knobs.compilation.dump_ir = True
    compile_triton()
    triton.knobs.compilation.dump_ir, triton.knobs.compilation.override = False, True
    for path in Path("stages").glob("*/*"):
        path.write_text(times(step.n, path.read_text())) if path.suffix == ".ptx" else path.unlink()
    return compile_triton()


HIDDEN = """
    class Hidden:
        n = {n}
        __repr__, __hash__, __eq__ = lambda _: "same", lambda _: 0, lambda *_: True
"""
AGGREGATE = """
    @tl.core._aggregate
    class Scaler:
        n: tl.constexpr
        @triton.constexpr_function
        def __init__(self):
            self.n = tl.constexpr(int(os.environ["FACTOR"]))
"""
TRITON = {
    "function in a tuple": in_lib(STEP, "A[0][0](v)", lambda lib: ((lib.step,),)),
    "function in a named tuple": in_lib(
        STEP + "P = collections.namedtuple('P', 'f')", "A.f(v)", lambda lib: lib.P(lib.step)
    ),
    "function in a tuple that is no constexpr": in_lib(
        STEP, "A[0](v)", lambda lib: (triton.language.constexpr(lib.step), 5), annotation=""
    ),
    "function in a global tuple": in_lib(STEP + "ALL = tl.constexpr((step,))", "lib.ALL[0](v)"),
    "default argument": in_lib(
        "N = {n}\n@triton.jit\ndef f(v, n: tl.constexpr = N):\n    return v * n", "lib.f(v)"
    ),
    "module's constant": in_lib("N = tl.constexpr({n})", "v * lib.N"),
    "object with one repr": in_lib(HIDDEN, "v * A.n", lambda lib: lib.Hidden()),
    "aggregate": in_lib(AGGREGATE, "v * lib.Scaler().n"),
    "builtin": in_lib(
        "@tl.core.builtin\ndef f(v, _semantic=None):\n    return _semantic.mul(v, {n}, False)",
        "lib.f(v)",
    ),
    "file's path": lambda step: compile_triton(file=f"kernel{step.n}.py"),
    "variable": with_variable("TRITON_DEFAULT_FP_FUSION", "0"),
    "knob set from Python": with_knob,
    "extern library": with_extern_library,
    "assembler": with_assembler,
    "assembler's options file": with_assembler_options_file,
    "pipeline hook": with_hook,
    "patched backend": with_patched_backend,
    "ir_override": with_ir_override,
    "override folder": with_override_folder,
}


def compile_cuda(text, **options):
    return cl.cuda_kernel(
        f"{text}\n__global__ void k(int* x) {{ *x = N; }}", "k", **options
    ).compile("sm_90")


def in_header(name, text, **options):
    def case(step):
        write(name, f"#define N {step.n}")
        return compile_cuda(text.replace("HERE", os.getcwd()), **options)

    return case


def with_new_file(name, text, **options):
    def case(step):
        write("b/n.h", "#define N 1")
        if step.is_changed:
            write(name, "#define N 2")
        return compile_cuda(text, include_dirs=["a", "b"], **options)

    return case


def with_link(step):
    Path("now").unlink(missing_ok=True)
    Path("now").symlink_to(Path(write(f"{step.n}/n.h", f"#define N {step.n}")).parent)
    return compile_cuda("#include <n.h>", include_dirs=["now"])


def with_other_working_directory(step):
    os.chdir(Path(write(f"{step.n}/n.h", f"#define N {step.n}")).parent)
    return compile_cuda("", options=["--pre-include", "n.h"])


def with_system_header(step):
    folders = (Path(write("cuda/cuda_fp16.h", f"#define N {step.n}")).parent,)
    nvrtc_compiler._system_folders = lambda: folders
    return compile_cuda("#include <cuda_fp16.h>")


def with_options_file(step):
    write("flags", "-O0" if step.is_changed else "-O3")
    return compile_cuda("#define N 1", options=["-Xptxas=--options-file=flags"])


def with_next_header(step):
    write("a/n.h", "#include_next <n.h>")
    return in_header("b/n.h", "#include <n.h>", include_dirs=["a", "b"])(step)


CUDA = {
    "macro with any suffix": in_header("a/n", "#define F <n>\n#include F", include_dirs=["a"]),
    "macro with a whole path": in_header("n.txt", '#define F "HERE/n.txt"\n#include F'),
    "digraph and parent folder": in_header("n.h", "%:include <../n.h>", include_dirs=["sources"]),
    "include_next": with_next_header,
    "header that shadows": with_new_file("a/n.h", "#include <n.h>"),
    "header that appears": with_new_file(
        "a/new.h",
        "#define F <new.h>\n#if __has_include(F)\n#define N 3\n#else\n#define N 4\n#endif",
    ),
    "link that is repointed": with_link,
    "header in memory that includes": in_header(
        "n.h", "#include <m.h>", headers={"m.h": '#include "n.h"'}
    ),
    "working directory": with_other_working_directory,
    "system header": with_system_header,
    "options file": with_options_file,
}
CASES = TRITON | CUDA


def _compile(name, step, folder, caches):
    os.chdir(folder)
    Path("sources").mkdir(exist_ok=True)
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    cl.set_build_dir(caches / "ours")
    os.environ["TRITON_CACHE_DIR"] = str(caches / "tritons")
    cubin = CASES[name](step)
    return hashlib.sha256(cubin.data).hexdigest(), cubin.details.get("written")


def outcomes(seed):
    """For each case: before the change, after it, and after it with empty caches. Each comes
    from a new process, which is forked from one that has compiled nothing."""
    chance, root = random.Random(seed), Path.cwd()
    cl.jit(lambda: None).compile("sm_90")  # Imports and loads what all the processes need.
    triton_api.compiler_version(90)
    nvrtc_compiler._toolkit_key()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for number, name in enumerate(chance.sample(sorted(CASES), len(CASES))):
            (folder := root / str(number)).mkdir()
            before, after = map(Step, (False, True), chance.sample(range(70, 250), 2))
            runs = [(before, root / "warm"), (after, root / "warm"), (after, folder / "cold")]
            yield name, [pool.apply(_compile, (name, step, folder, at)) for step, at in runs]
