"""cl.to_tensorrt: a torch operator as a plugin of tensorrt.plugin."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Error
from ...pickling import public
from ...shim.objects import plain_scalar
from ..contract import plain_for_export
from ..torch.custom_operator import Operator, operator_behind
from ..torch.operator_plans import TracedPlans
from ..torch.schema import flatten, map_tensors
from .aot import Unfit
from .build_queries import ExportedAnswers, TracedAnswers, check_type, operand_of, operands_in
from .node_attribute import A_TENSOR, encode
from .torch_converter import add_converter, copied_and_given_twice

if TYPE_CHECKING:
    from tensorrt import ILayer, INetworkDefinition

_log = logging.getLogger("cubin_launcher")

_plugins: dict[str, Plugin] = {}


@public
def to_tensorrt(op: Callable[..., object], *, aot: bool | None = None) -> Plugin:
    """Registers what cl.to_torch returned with tensorrt.plugin, and with Torch-TensorRT if that is
    installed.

    The plugin uses `aot_impl` if that serves every size, and otherwise `impl`. `aot=True` insists
    on `aot_impl`, and checks each engine's profile instead. `aot=False` insists on `impl`.
    """
    if (operator := operator_behind(op)) is None:
        raise TypeError(
            f"to_tensorrt(): 'op' must be an operator of cl.to_torch, got {op!r}; register the "
            "function there first"
        )
    if aot is not None and not isinstance(aot, bool):
        raise TypeError(f"to_tensorrt(): 'aot' must be True, False or None, got {aot!r}")
    if known := _plugins.get(operator.name):
        if known._operator is operator and aot in (None, known.aot):
            return known
        raise ValueError(
            f"to_tensorrt(): the operator must have a new name, got {operator.name}, which "
            "TensorRT keeps for as long as the process runs; give cl.to_torch another"
        )
    if not importlib.util.find_spec("tensorrt"):
        raise Error("to_tensorrt() needs TensorRT; install this package's tensorrt extra")
    plugin = _plugins[operator.name] = Plugin(operator, aot)
    _log.info("%s", plugin)
    return plugin


class Plugin:
    """`aot` is True if it goes through `aot_impl`, and `reason` says why it does or does not.

    Call it as the operator, with an ITensor for each tensor, to get what `add_plugin` takes.
    """

    def __init__(self, operator: Operator, aot: bool | None) -> None:
        from .callbacks import Callbacks

        self._operator, plans = operator, operator.plans
        if plans.written:
            written = [plans.names[position] for position in sorted(plans.written)]
            raise ValueError(
                f"to_tensorrt(): the operator must write no input, got {plans.name}, which writes "
                f"{written}; give cl.to_torch a jit function and writes=(), and return the tensor"
            )
        self._answers: TracedAnswers | ExportedAnswers = (
            TracedAnswers(plans) if isinstance(plans, TracedPlans) else ExportedAnswers(plans)
        )
        inputs = operands_in(self._answers.example)
        if not (inputs and plans.output_count):
            raise ValueError(
                f"to_tensorrt(): the operator must take a tensor and return one, got {plans.name}, "
                f"which takes {len(inputs)} and returns {plans.output_count}"
            )
        results = self._answers.example_results()
        for operand in inputs:
            check_type(plans.name, operand.dtype, len(operand.sizes))
        for result in results:
            check_type(plans.name, result.dtype, len(result.shape))
        self._aot, self._reason = self._choose(aot)

        entry = None if self.aot else plans.dense_entry()
        if importlib.util.find_spec("torch_tensorrt"):
            add_converter(operator, self._add_layer)
        has_only_tensors = all(parameter.type == "Tensor" for parameter in plans.parameters)
        has_attribute = not has_only_tensors or any(result.is_copy for result in results)
        self._callbacks = Callbacks(operator.name, self._answers, len(inputs), has_attribute)
        self._callbacks.register(plans.output_count, entry)

    @property
    def aot(self) -> bool:
        return self._aot

    @property
    def reason(self) -> str:
        return self._reason

    def __repr__(self) -> str:
        route = "aot_impl" if self.aot else "impl"
        return f"{self._operator.name} goes through {route}: {self.reason}"

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._layer(self._operator.positional(args, kwargs), unused=0)

    def _choose(self, aot: bool | None) -> tuple[bool, str]:
        if aot is False:
            return False, "aot=False was given"
        try:
            self._answers.check_fit(at_any_size=not aot)
        except Unfit as reason:
            if aot:
                raise ValueError(
                    f"to_tensorrt(): with aot=True, {self._operator.name} must fit aot_impl, but "
                    f"{reason}; change that, or leave 'aot' out"
                ) from None
            return False, str(reason)
        return True, "it is one launch of PTX that takes each input, then numbers, then each output"

    def _add_layer(
        self,
        network: INetworkDefinition,
        values: Sequence[object],
        example: Sequence[object],
        unused: int,
    ) -> ILayer:
        self._answers.add_example(map_tensors(operand_of, example))
        return network.add_plugin(self._layer(values, unused), aot=self.aot)

    def _layer(self, values: Sequence[object], unused: int) -> object:
        plans, tensors = self._operator.plans, []

        def mark(tensor: object) -> object:
            tensors.append(tensor)
            return A_TENSOR

        plain = [*map(plain_scalar, values)]
        if not isinstance(plans, TracedPlans):
            plain = [x if isinstance(x, bool) else plain_for_export(x) for x in plain]
        marked = map_tensors(mark, plain)
        for parameter, value in zip(plans.parameters, marked, strict=True):
            if not parameter.type.startswith("Tensor") and A_TENSOR in flatten([value]):
                raise TypeError(
                    f"{plans.name}(): '{parameter.name}' must be known when the engine is built, "
                    "got a tensor; compute it inside the wrapper, from its tensors' sizes"
                )
        accepted = [p.accept(plans.name, v) for p, v in zip(plans.parameters, marked, strict=True)]
        if len(tensors) != (count := len(operands_in(self._answers.example))):
            raise TypeError(
                f"{plans.name}(): the plugin must get {count} tensors, as in the operator's "
                f"example, got {len(tensors)}; register another operator for this call"
            )
        if shared := copied_and_given_twice(plans, values):
            raise ValueError(
                f"{plans.name}(): '{shared}' is copied before it is written, so no other argument "
                "may be that tensor, got it twice; pass it through an identity layer"
            )
        return self._callbacks.layer(tensors, encode(accepted, unused))
