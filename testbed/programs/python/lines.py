"""Prints, in JSON, the tables of lines of some real code, and what Python makes of them.

Each entry has a first line, a table, and the line of each instruction.
"""

from __future__ import annotations

import argparse
import asyncio.base_events
import dis
import json
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

# Steps too large for one entry of a table, forwards and backwards.
FAR = "for x in y:\n" + "\n" * 5000 + " f(" + "a," * 300 + "\n" * 200 + "b)"


def within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from within(constant)


def entry(code: Any) -> tuple[int, list[int], list[int | None]]:
    if hasattr(code, "co_lines"):
        lines = [line or None for start, end, line in code.co_lines() for _ in range(start, end, 2)]
        return code.co_firstlineno, list(code.co_linetable), lines
    starts, lines = dict(dis.findlinestarts(code)), [None]
    for offset in range(0, len(code.co_code), 2):
        lines.append(starts.get(offset, lines[-1]))
    return code.co_firstlineno, list(code.co_lnotab), lines[1:]


sources = [Path(str(m.__file__)).read_text("utf-8") for m in (argparse, asyncio.base_events)]
modules = [compile(source, "sample", "exec") for source in [FAR, *sources]]
print(json.dumps([entry(code) for module in modules for code in within(module)]))
