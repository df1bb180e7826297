"""Finding the instructions of a code object that can touch outside state, and their operands.

The interpreter does not tell a tool how deep its stack is, so that is worked out from the code.
"""

import dis
import inspect
import itertools
import sys
import types
import weakref
from typing import NamedTuple


class Instruction(NamedTuple):
    """The indices count a frame's variables and then its stack, as the shim's `frame_item` does."""

    action: str  # The name of its handler in instructions.py.
    top: int  # The index just past its last operand.
    end: int  # The same once it has run.
    argument: int
    name: str  # Its attribute, variable or operator.
    following: int  # The offset of the next instruction.
    use: str  # The name of the next instruction, which gets the result.

    @property
    def is_discarded(self) -> bool:
        return self.use == "POP_TOP"


_OPERATORS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "MODULO": "%", "AND": "&", "OR": "|"}
_OPERATORS |= {"XOR": "^", "FLOOR_DIVIDE": "//", "TRUE_DIVIDE": "/", "POWER": "**"}
_OPERATORS |= {"LSHIFT": "<<", "RSHIFT": ">>", "MATRIX_MULTIPLY": "@"}
# Python 3.10 has an instruction for each operator.
_OLD_OPERATORS = {f"BINARY_{name}": symbol for name, symbol in _OPERATORS.items()}
_OLD_OPERATORS |= {f"INPLACE_{name}": f"{symbol}=" for name, symbol in _OPERATORS.items()}

_NAMES_BY_ACTION = {
    "load_global": "LOAD_GLOBAL",
    "load_name": "LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
    "store_global": "STORE_GLOBAL",
    "store_name": "STORE_NAME",
    "delete_global": "DELETE_GLOBAL",
    "load_cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    "store_cell": "STORE_DEREF",
    "delete_cell": "DELETE_DEREF",
    "make_function": "MAKE_FUNCTION",
    "import_from": "IMPORT_FROM",
    "load_attribute": "LOAD_ATTR LOAD_METHOD",
    "load_super_attribute": "LOAD_SUPER_ATTR",
    "store_attribute": "STORE_ATTR DELETE_ATTR",
    "get_item": "BINARY_SUBSCR",
    "set_item": "STORE_SUBSCR",
    "delete_item": "DELETE_SUBSCR",
    "get_slice": "BINARY_SLICE",
    "set_slice": "STORE_SLICE",
    "contains": "CONTAINS_OP",
    "compare": "COMPARE_OP",
    "compare_identities": "IS_OP",
    "operate": " ".join(["BINARY_OP", *_OLD_OPERATORS]),
    "operate_on_one": "UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE",
    "test_truth": """TO_BOOL UNARY_NOT POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE JUMP_IF_FALSE_OR_POP
        JUMP_IF_TRUE_OR_POP POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE
        POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE""",
    "iterate": """GET_ITER FOR_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND
        SET_UPDATE DICT_UPDATE DICT_MERGE MATCH_SEQUENCE MATCH_MAPPING""",
    "match_class": "MATCH_CLASS",
    "enter": "SETUP_WITH BEFORE_WITH LOAD_SPECIAL",
    "call": "CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD",
    "call_unpacking": "CALL_FUNCTION_EX",
    "return_value": "RETURN_VALUE",
    "format_value": "FORMAT_VALUE",
    "format_simply": "FORMAT_SIMPLE",
    "format_with_spec": "FORMAT_WITH_SPEC",
    "convert_value": "CONVERT_VALUE",
    "build_string": "BUILD_STRING",
}
_ACTIONS = {name: action for action, names in _NAMES_BY_ACTION.items() for name in names.split()}

# These move values about, steer, or call Python methods, which are observed like any other code.
_HARMLESS_PREFIXES = (
    "LOAD_FAST",
    "STORE_FAST",
    "BUILD_",
    "JUMP_",
    "POP_",
    "ROT_",
    "END_",
    "SETUP_",
)
_HARMLESS_NAMES = """ASYNC_GEN_WRAP BEFORE_ASYNC_WITH CALL_INTRINSIC_1 CALL_INTRINSIC_2
    CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COPY COPY_DICT_WITHOUT_KEYS COPY_FREE_VARS
    DELETE_FAST DELETE_NAME DUP_TOP DUP_TOP_TWO EXTENDED_ARG GEN_START GET_AITER GET_ANEXT
    GET_AWAITABLE GET_LEN IMPORT_NAME IMPORT_STAR KW_NAMES LIST_APPEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_LOCALS
    LOAD_SMALL_INT MAKE_CELL MAP_ADD MATCH_KEYS NOP NOT_TAKEN PRECALL PREP_RERAISE_STAR
    PRINT_EXPR PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR
    SEND SET_ADD SET_FUNCTION_ATTRIBUTE SWAP WITH_EXCEPT_START YIELD_FROM YIELD_VALUE
    """
_HARMLESS = frozenset(_HARMLESS_NAMES.split())

_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD"}
_ENDS |= {"JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_found: weakref.WeakKeyDictionary[types.CodeType, dict[int, Instruction]]
_found = weakref.WeakKeyDictionary()


def variables_of(code: types.CodeType) -> tuple[str, ...]:
    """Returns the name of each of a frame's items that comes before its stack."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # An argument that is a cell has only one item.
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return (*code.co_varnames, *cells, *code.co_freevars)


def stack_depths(code: types.CodeType) -> dict[int, int]:
    """Returns, by offset, how deep the stack is before each instruction that can be reached."""
    listing = dis.Bytecode(code)
    instructions = [*listing]
    places = {each.offset: place for place, each in enumerate(instructions)}
    # A generator is started with a value, which dis counts only from Python 3.13 on.
    pending = [(0, int(bool(code.co_flags & RESUMABLE) and sys.version_info < (3, 13)))]
    pending += [
        (e.target, e.depth + e.lasti + 1) for e in getattr(listing, "exception_entries", ())
    ]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for each in instructions[places[offset] :]:
            if each.offset in depths:
                break
            depths[each.offset] = depth
            is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
            if is_jump and each.opname != "END_ASYNC_FOR":  # Its target is only a note.
                jumped = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
                pending.append((each.argval, jumped))
            if each.opname in _ENDS:
                break
            depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return depths


def waiting_items(frame: types.FrameType) -> range:
    """Returns the indices of the items in use in the frame of a generator that is not running."""
    code, offset = frame.f_code, frame.f_lasti
    # The depth counts the value that it has yielded, or the one that it will be sent. In Python
    # 3.10 a `yield from` waits one instruction earlier, where there is neither.
    is_before = sys.version_info < (3, 11) and code.co_code[offset + 2] == dis.opmap["YIELD_FROM"]
    depth = stack_depths(code).get(offset, 0) - (not is_before)
    return range(len(variables_of(code)) + max(depth, 0))


def instructions_of(code: types.CodeType) -> dict[int, Instruction]:
    """Returns the instructions that need a handler, by the offset at which each is announced."""
    if (found := _found.get(code)) is not None:
        return found
    found, depths, base = {}, stack_depths(code), len(variables_of(code))
    listed, start = [*dis.get_instructions(code)], 0
    for each, following in itertools.pairwise([*listed, listed[-1]]):
        # Python 3.10 announces only the first EXTENDED_ARG, and not the instruction after it. In
        # 3.11 a call must be handled before its PRECALL, which takes a bound method apart.
        if each.opname in ("EXTENDED_ARG", "PRECALL"):
            continue
        offset, start = start, following.offset
        action = _action_of(each)
        if action is None or each.offset not in depths:
            continue
        top = base + depths[each.offset]
        end = top + dis.stack_effect(each.opcode, each.arg, jump=False)
        argument, name = each.arg or 0, _OLD_OPERATORS.get(each.opname) or each.argval
        if each.opname == "CALL":  # In Python 3.11, dis has PRECALL take the arguments.
            top = end + argument + 1
        elif each.opname == "BINARY_OP" or action == "refuse_unknown":
            name = each.argrepr if each.opname == "BINARY_OP" else each.opname
        elif action.endswith("_cell") and sys.version_info < (3, 11):
            argument += code.co_nlocals
        name = name if isinstance(name, str) else ""
        found[offset] = Instruction(action, top, end, argument, name, start, following.opname)
    return _found.setdefault(code, found)


def _action_of(instruction: dis.Instruction) -> str | None:
    name = instruction.opname
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return "get_item"
    if name in _ACTIONS:
        return _ACTIONS[name]
    return None if name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES) else "refuse_unknown"
