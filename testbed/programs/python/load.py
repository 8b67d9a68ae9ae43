"""What rocm/load.c does for benchmarks, from Python and 20 calls deep.

Usage: load.py LIBHSA

It obeys its input one line at a time, and answers "ok ns=N made=N".
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import time
from collections.abc import Callable

DEPTH = 20
hsa, signal = ctypes.CDLL(sys.argv[1]), ctypes.c_uint64()
create, destroy, result = hsa.hsa_signal_create, hsa.hsa_signal_destroy, ctypes.byref(signal)


def churn(count: int) -> None:
    for _ in range(count):
        assert create(0, 0, None, result) == 0 and destroy(signal) == 0


def leak(count: int) -> None:
    for _ in range(count):
        assert create(0, 0, None, result) == 0


def nested(depth: int, work: Callable[[int], None], number: int) -> None:
    if depth:
        nested(depth - 1, work, number)
    else:
        work(number)


def trickle(per_second: int) -> None:
    """From now on, leaks from ten different stacks."""

    def for_ever() -> None:
        for more in itertools.cycle(range(10)):
            nested(DEPTH + more, leak, per_second // 2)
            time.sleep(0.5)

    threading.Thread(target=for_ever, daemon=True).start()


assert hsa.hsa_init() == 0
made = 0
print("ok", flush=True)
for line in sys.stdin:
    name, number = line.split()[0], int(line.split()[1])
    start = time.thread_time_ns()
    nested(DEPTH, {"churn": churn, "leak": leak, "trickle": trickle}[name], number)
    made += 0 if name == "trickle" else number
    print(f"ok ns={time.thread_time_ns() - start} made={made}", flush=True)
