"""Tables of tensors' addresses. A launch fills one from its parameters, so no copy from the host is
needed, and a graph that is replayed gets each call's addresses."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from .. import dtypes
from ..kernels.cubin import Cubin
from ..plan.plan import Launch, Parameter, Pointer, value_expr
from ..plan.views import NULL, View
from ..shim.devices import Device
from ..symbolic.expr import const
from ..symbolic.numbers import Int
from .checks import check_range, pointer_to
from .sites import KernelCall, Loose, nothing_is_loose
from .triton_call import TritonCall

WORDS_PER_LAUNCH = 64


def write_words(table: tl.tensor, count: tl.tensor, words: tl.tuple) -> None:
    for index in tl.static_range(len(words)):
        tl.store(table + index, words[index], mask=index < count)


# Nothing can be specialised on in these examples, so its one CUBIN takes any words.
_EXAMPLE = TritonCall(
    triton.JITFunction(write_words, do_not_specialize=["table"]),
    (1,),
    (View(NULL, dtypes.BY_NAME["int64"], (), ()), 3, (2**40 + 1,) * WORDS_PER_LAUNCH),
    {"num_warps": 1},
)


def fill(device: Device, table: Parameter, words: Sequence[Parameter]) -> Launch:
    launch = _EXAMPLE.lower(device, nothing_is_loose)
    rest = launch.parameters[2 + WORDS_PER_LAUNCH :]
    unused = [const(0)] * (WORDS_PER_LAUNCH - len(words))
    return replace(launch, parameters=(table, const(len(words)), *words, *unused, *rest))


@dataclass(frozen=True)
class FillCall:
    """The step that a wrapper's torch.tensor([x.data_ptr(), ...]) becomes."""

    table: View
    words: Sequence[View | Int]

    name = write_words.__name__
    is_built_in = True

    def leaves(self) -> list[object]:
        return [self.table, *self.words]

    def constexprs(self) -> dict[str, object]:
        return {}

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        return _EXAMPLE.survey(device, nothing_is_loose)

    def lower(self, device: Device, loose: Loose) -> Launch:
        subject, is_signed = "torch.tensor(): an item", self.table.dtype.name == "int64"
        words: list[Parameter] = []
        for word in self.words:
            if isinstance(word, View):
                words.append(pointer_to(word, subject, written=False))
            else:
                check_range(subject, word, str(self.table.dtype), 64, signed=is_signed)
                words.append(value_expr(word))
        return fill(device, pointer_to(self.table, subject, written=True), words)


@dataclass(frozen=True)
class ReachingCall:
    """A launch that is given a table, and so may use each tensor whose address is in that."""

    call: KernelCall
    reached: Sequence[View]

    is_built_in = False

    @property
    def name(self) -> str:
        return self.call.name

    def leaves(self) -> list[object]:
        return [*self.call.leaves(), *self.reached]

    def constexprs(self) -> dict[str, object]:
        return self.call.constexprs()

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        return self.call.survey(device, loose)

    def lower(self, device: Device, loose: Loose) -> Launch:
        launch, subject = self.call.lower(device, loose), f"{self.name}(): a tensor in a table"
        written = launch.cubin.details.get("writes_by_address") is not False
        pointers = (pointer_to(view, subject, written=written) for view in self.reached)
        return replace(launch, reaches=tuple(p for p in pointers if isinstance(p, Pointer)))
