"""Leaks pyopencl buffers for ever. It first prints "line" and the number of the guilty one."""

import sys
import time

import pyopencl

context = pyopencl.Context(pyopencl.get_platforms()[0].get_devices())
kept: list[object] = []


def handle() -> int:
    pyopencl.Buffer(context, pyopencl.mem_flags.READ_WRITE, 65536).release()
    kept.append(pyopencl.Buffer(context, pyopencl.mem_flags.READ_WRITE, 4096))
    return sys._getframe().f_lineno - 1


print("line", handle(), flush=True)
while True:
    handle()
    time.sleep(0.05)
