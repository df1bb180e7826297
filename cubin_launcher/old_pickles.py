"""Loading the pickles of the first release, which name the modules and classes of that release.

Each old name leads to today's public constructor, or to a function that calls it. Today's pickles
name only public constructors, so this table never grows.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

cl = sys.modules[__package__]


class _Fields:
    """Takes the attributes of an object whose class is gone."""


class _Tuple(tuple[object, ...]):
    """Takes the items of a named tuple whose class is gone."""

    def __new__(cls, *items: object) -> "_Tuple":
        return super().__new__(cls, items)


def _turning_into(upgrade: Callable[[dict[str, Any]], object]) -> type:
    """A class whose instance, once pickle has given it its attributes, is what `upgrade` makes."""

    def become(self: object, state: dict[str, Any]) -> None:
        made = upgrade(state)
        self.__class__, self.__dict__ = type(made), vars(made)

    return type("Upgrading", (), {"__setstate__": become})


def _cuda_kernel(definition: Any, parameter_names: object) -> object:
    options = {key: vars(definition)[key] for key in ("strided", "cluster", "cooperative")}
    if prebuilt := getattr(definition.compile, "__self__", None):
        signature = ", ".join(f"{ctype} {name or ''}" for ctype, name in prebuilt._declarations)
        return cl.load_kernel(prebuilt._image, definition.name, signature=signature, **options)
    (source,) = definition.compile.args
    options |= {"options": source.options, "headers": dict(source.headers)}
    kernel = cl.cuda_kernel(source.text, definition.name, **options)
    if source.path:
        kernel.__setstate__(source.path)
    return kernel


def _overload(state: dict[str, Any]) -> object:
    from .library.declare.overload import Overload
    from .shim.objects import groups

    given = state["_args"], state["_kwargs"]  # A _Hole stands for each parameter.
    args, kwargs = groups.map(lambda hole: state["parameters"][hole.position][1], given, _Fields)
    return Overload(state["name"], state["_wrapper"], args, kwargs)


def _export(state: dict[str, Any]) -> object:
    return getattr(cl.load(state["_archive"].data, graphs=state["_graphs"]), state["__name__"])


def _jax_function(state: dict[str, Any]) -> object:
    writes = state["_returned"] if state["_is_explicit"] else None
    return cl.to_jax(state["_function"], state["_backward"], writes)


# This lists the classes of each old module, which also has every public name. The classes of
# kernels/cubin.py, prebuilt.py, c_types.py and elf.py are still where those pickles look for them.
_OLD_NAMES: dict[str, dict[str, object]] = {
    "function": {"Function": lambda wrapper, graphs: cl.jit(wrapper, graphs=graphs)},
    "direct.cuda": {"CudaKernel": _cuda_kernel, "_CompileOnce": lambda compile_for: compile_for},
    "direct.triton": {"TritonKernel": lambda kernel: cl.triton_kernel(kernel)},
    "launches.cuda_call": {"CudaDefinition": _Fields},
    "kernels.nvrtc": {"Source": _Fields, "compile_kernel": _Fields},
    "library.overload": {
        "Overload": _turning_into(_overload),
        "Parameter": _Tuple,
        "_Hole": _Fields,
    },
    "library.loading": {"Export": _turning_into(_export)},
    "library.archive": {"Archive": _Fields},
    "frameworks.jax_call": {"JaxFunction": _turning_into(_jax_function)},
    **{f"engines.{name}": {} for name in ("onnx_export", "onnx_session", "tensorrt_plugin")},
    **{name: {} for name in ("frameworks.torch_operator", "library.library")},
    **{name: {} for name in ("runtime.streams", "store")},
}


def _public_name(name: str) -> object:
    if name not in cl.__all__:
        raise AttributeError(name)
    return getattr(cl, name)


class _OldModules:
    """Finds and loads the modules of _OLD_NAMES, and their packages. Python asks it last."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package == __package__ and any(f"{old}.".startswith(f"{rest}.") for old in _OLD_NAMES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        classes = _OLD_NAMES.get(module.__name__.partition(".")[2], {})
        vars(module).update(classes, __getattr__=_public_name)


def register_old_modules() -> None:
    sys.meta_path.append(_OldModules())
