"""The hash of a function's bytecode, without line numbers and other details of layout.

The hash is part of stored fingerprints, so it must never change.
"""

import dis
from types import CodeType
from typing import Any

from evalckpt.records.encoding import digest

# These instructions vary with layout, or with what else was compiled in the same file.
_NOISE = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def constant_text(value: Any) -> str:
    """Describe a constant in a way that depends on no hash seed and no function's name."""
    if isinstance(value, CodeType):
        return bytecode_hash(value)
    if isinstance(value, frozenset):
        return f"{{{sorted(map(constant_text, value))}}}"
    if isinstance(value, tuple):
        return f"({list(map(constant_text, value))})"
    if isinstance(value, str) and ".<locals>." in value:
        return "a nested definition's name"
    return hex(value) if type(value) is int else ascii(value)


def bytecode_hash(code: CodeType) -> str:
    kept: list[dis.Instruction] = []
    ordinal = {}
    for instruction in dis.get_instructions(code):
        ordinal[instruction.offset] = len(kept)
        if instruction.opname not in _NOISE:
            kept.append(instruction)
    steps = [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            ordinal.get(step.argval) if step.opcode in _JUMPS else _argument(code, step),
        )
        for step in kept
    ]
    count = code.co_argcount + code.co_kwonlyargcount
    return digest(repr((code.co_varnames[:count], steps)))


def _argument(code: CodeType, step: dis.Instruction) -> str:
    if step.opcode in dis.hasconst and step.arg is not None:
        return constant_text(code.co_consts[step.arg])
    return ascii(step.argval)
