"""Teaching Torch-TensorRT to put a plugin in place of an operator's node."""

import itertools
import operator as operators
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..torch.custom_operator import Operator
from ..torch.operator_plans import Plans
from ..torch.schema import flatten, map_tensors, spec_of


def add_converter(operator: Operator, add_layer: Callable[..., Any]) -> None:
    """`add_layer` takes the network, the arguments, an example of them, and the unused outputs."""
    try:
        from torch_tensorrt.dynamo import conversion

        conversion.ConversionContext.current_node  # noqa: B018  New in 2.13.
    except Exception as error:  # Without a GPU, the import raises whatever torch does.
        warnings.warn(
            f"to_tensorrt(): {operator.name} is not registered with Torch-TensorRT, which must be "
            f"2.13 or later and see a GPU, got {error!r}",
            stacklevel=4,
        )
        return

    def can_convert(node: Node, settings: object = None) -> bool:
        if obstacle := _obstacle(operator, node):
            warnings.warn(f"{operator.name} stays outside the engine: {obstacle}", stacklevel=1)
        return not obstacle

    def convert(
        ctx: Any, target: object, args: Sequence[object], kwargs: dict[str, object], name: str
    ) -> object:
        node, numbers = ctx.current_node, itertools.count()

        def as_input(value: object) -> object:  # A weight arrives as torch's tensor.
            label = f"{name}_input{next(numbers)}"
            return conversion.converter_utils.get_trt_tensor(ctx, value, label, min_rank=0)

        values = map_tensors(as_input, operator.positional(args, kwargs))
        outputs, used = range(operator.plans.output_count), _used_outputs(operator, node)
        unused = sum(1 << index for index in outputs if index not in used)
        example = map_tensors(spec_of, _example_of(operator, node))
        layer = add_layer(ctx.net, values, example, unused)
        layer.name = f"[{target}]-[{name}]"
        return layer.get_output(0) if len(outputs) == 1 else tuple(map(layer.get_output, outputs))

    conversion.dynamo_tensorrt_converter(
        operator.target, capability_validator=can_convert, supports_dynamic_shapes=True
    )(convert)


def copied_and_given_twice(plans: Plans, values: Sequence[object]) -> str | None:
    """Returns the name of a copied parameter whose tensor is also another argument. A plugin's
    inputs are separate, so that argument would miss the writes that it sees in eager."""
    given = [*map(id, flatten(values))]
    for position in sorted(plans.copied_by_plans):
        if any(x is not None and given.count(id(x)) > 1 for x in flatten([values[position]])):
            return plans.names[position]
    return None


def _obstacle(operator: Operator, node: Node) -> str | None:
    example = _example_of(operator, node)
    if any(isinstance(value, (torch.SymInt, torch.SymFloat)) for value in flatten(example)):
        return "it is given a number that varies; compute that inside the wrapper"
    if any(n.op == "get_attr" and _value_of(n).dtype == torch.uint8 for n in node.all_input_nodes):
        return "Torch-TensorRT takes no uint8 weight; store it as int8"
    if partial := operator.partial_outputs(example):
        return f"result {partial[0]} is a slice of a larger tensor; return a .clone() of it"
    if name := copied_and_given_twice(operator.plans, operator.positional(node.args, node.kwargs)):
        return f"'{name}' is written, and is also given for another parameter"
    for index, output in _used_outputs(operator, node).items():
        # Torch-TensorRT's as_strided takes every tensor to be row-major.
        is_restrided = any(u.target is torch.ops.aten.as_strided.default for u in output.users)
        if is_restrided and not output.meta["val"].is_contiguous():
            return f"result {index} is not contiguous and has a strided view; return a .clone()"
    return None


def _used_outputs(operator: Operator, node: Node) -> dict[Any, Node]:
    if operator.plans.output_count == 1:
        return {0: node}
    return {user.args[1]: user for user in node.users if user.target is operators.getitem}


def _example_of(operator: Operator, node: Node) -> tuple[object, ...]:
    return operator.positional(*torch.fx.node.map_arg((node.args, node.kwargs), _value_of))


def _value_of(node: Node) -> Any:
    if node.op == "get_attr":
        return operators.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta["val"]
