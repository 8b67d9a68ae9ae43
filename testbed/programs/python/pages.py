"""Keeps host memory for ever, in one of several ways, beside a buffer that each request frees.

Usage: pages.py LIBRARY WAY

It first prints "line" and the number of the guilty one. The way `timed` instead serves a request
for each line of its input, which gives its steps of arithmetic, and prints the CPU time taken.
"""

import ctypes
import mmap
import sys
import threading
import time
from collections.abc import Callable

KIB, MIB = 1 << 10, 1 << 20
POPULATE = 0x8000
kept: list[object] = []
log = bytearray()


def line_above() -> int:
    return sys._getframe(1).f_lineno - 1


def on_the_heap() -> int:
    kept.append(b"x" * 50 * KIB)
    return line_above()


def populated() -> int:
    kept.append(mmap.mmap(-1, 64 * KIB, mmap.MAP_PRIVATE | POPULATE))
    return line_above()


def shared() -> int:
    kept.append(block := mmap.mmap(-1, 64 * KIB, mmap.MAP_SHARED))
    block[::4096] = b"x" * 16
    return line_above()


def resized() -> int:
    log.extend(PIECE)
    return line_above()


def huge() -> int:
    kept.append(block := mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE))
    block.madvise(mmap.MADV_HUGEPAGE)
    time.sleep(1)
    block[2 * MIB - 1] = 1
    return line_above()


def scratch() -> None:
    with mmap.mmap(-1, 512 * KIB, mmap.MAP_PRIVATE) as block:
        block[::4096] = b"x" * 128


def serve(leak: Callable[[], int]) -> None:
    """Each request has a thread of its own."""
    print("line", leak(), flush=True)
    while True:
        for work in [scratch, leak]:
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        time.sleep(0.1)


def timed() -> None:
    for number, steps in enumerate(sys.stdin):
        start = time.thread_time_ns()
        on_the_heap()
        for _ in range(32):
            scratch()
        sum(range(int(steps)))
        print(f"served {number} nanoseconds={time.thread_time_ns() - start}", flush=True)


PIECE = b"x" * 64 * KIB
ctypes.CDLL(sys.argv[1]).hsa_signal_create(0, 0, None, ctypes.byref(ctypes.c_ulong()))
if sys.argv[2] == "timed":
    timed()
else:
    serve(globals()[sys.argv[2]])
