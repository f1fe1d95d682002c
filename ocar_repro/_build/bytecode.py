"""Reading compiled code: what it does, and which names and modules it uses.

Bytecode is what really runs. Source may be missing, as in a shell, or may have been edited since
it was imported. Line numbers, comments and docstrings are left out here.
"""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

# These depend on the layout, or on whether a module was imported in the same cell.
_IDLE = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# What a class body stores about its text and its place.
DESCRIPTIONS = {"__doc__", "__module__", "__qualname__", "__firstlineno__"}


class Operation(NamedTuple):
    "An instruction with the value of its argument. That of a jump is its target's index."

    name: str
    argument: Any


class Use(NamedTuple):
    "A use of a global or a closure's variable, with the `attributes` that are then taken of it."

    name: str
    is_global: bool
    attributes: tuple[str, ...]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in DESCRIPTIONS:
            kept.pop()  # which loaded its value
        elif instruction.opname not in _IDLE:
            kept.append(instruction)
    return kept


def _operations(code: CodeType) -> list[Operation]:
    instructions = _instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    operations = []
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasconst:
            argument = code.co_consts[instruction.arg or 0]
        elif instruction.opcode in _JUMPS:
            argument = bisect_left(offsets, argument)
        operations.append(Operation(_SAME_AS.get(instruction.opname, instruction.opname), argument))
    return operations


def behaviour(code: CodeType) -> list[Any]:
    "All that decides what `code` does. Nested functions and classes are in it as code."
    offsets = [instruction.offset for instruction in _instructions(code)]
    bytecode: Any = dis.Bytecode(code)
    handlers = {  # for each instruction, where an exception goes
        index: bisect_left(offsets, entry.target)
        for entry in bytecode.exception_entries
        for index in range(bisect_left(offsets, entry.start), bisect_left(offsets, entry.end))
    }
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    signature = counts, code.co_flags & _STARRED, code.co_varnames
    return [signature, handlers, *map(tuple, _operations(code))]


def _with_nested(code: CodeType) -> Iterator[list[Operation]]:
    yield _operations(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def uses(code: CodeType) -> Iterator[Use]:
    "Each read of a global or a closure's variable, in `code` and in what it defines."
    for operations in _with_nested(code):
        for index, (name, argument) in enumerate(operations):
            if name.startswith("LOAD") and name.endswith(("GLOBAL", "GLOBALS", "NAME", "DEREF")):
                following = takewhile(lambda op: op.name == "LOAD_ATTR", operations[index + 1 :])
                yield Use(argument, not name.endswith("DEREF"), tuple(a for _, a in following))


def imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...], int]]:
    "For each import statement, the module, the names taken from it, and its number of dots."
    for operations in _with_nested(code):
        for index, (name, module) in enumerate(operations):
            if name == "IMPORT_NAME":
                level, names = operations[index - 2 : index]
                yield module, names.argument or (), level.argument
