"""Teaching Torch-TensorRT to put a plugin in place of an operator's node."""

from __future__ import annotations

import itertools
import operator as operators
from collections.abc import Callable
from typing import Any

import torch

from ..frameworks.torch_operator import Operator
from ..frameworks.torch_schema import map_tensors_in, spec_of


def add_converter(operator: Operator, add_layer: Callable[[Any, Any, Any, int], Any]) -> None:
    """`add_layer` takes the network, the arguments, an example of them, and the unused outputs."""
    from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter
    from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor

    def convert(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
        node, numbers = ctx.current_node, itertools.count()
        fakes = operator.positional(*torch.fx.node.map_arg((node.args, node.kwargs), _value_of))
        if partial := operator.partial_outputs(fakes):
            raise ValueError(
                f"for Torch-TensorRT, result {partial[0]} of {operator.plans.name}() must be all "
                "of its tensor, got a slice; return a .clone() of it"
            )

        def as_input(value: Any) -> Any:  # A weight arrives as torch's tensor.
            return get_trt_tensor(ctx, value, f"{name}_input{next(numbers)}", min_rank=0)

        values = map_tensors_in(operator.positional(args, kwargs), as_input)
        outputs = range(operator.plans.output_count)
        used = [user.args[1] for user in node.users if user.target is operators.getitem]
        unused = sum(1 << index for index in outputs if len(outputs) > 1 and index not in used)
        layer = add_layer(ctx.net, values, map_tensors_in(fakes, spec_of), unused)
        layer.name = f"[{target}]-[{name}]"
        return layer.get_output(0) if len(outputs) == 1 else tuple(map(layer.get_output, outputs))

    dynamo_tensorrt_converter(operator.target, supports_dynamic_shapes=True)(convert)


def _value_of(node: Any) -> Any:
    if node.op == "get_attr":
        return operators.attrgetter(node.target)(node.graph.owning_module)
    return node.meta["val"]
