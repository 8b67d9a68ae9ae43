"""Calls CUDA's driver directly, and keeps its own count of what it holds."""

from __future__ import annotations

import ctypes
import mmap
from collections import Counter
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

KERNEL = b".version 6.0\n.target sm_52\n.address_size 64\n.visible .entry k%d() { ret; }\n"
MIB = 1 << 20
# The start of a pool's properties and of an allocation's is the same.
PINNED_ON_DEVICE_0 = (ctypes.c_int32 * 22)(1, 0, 1, 0)


class Driver:
    """A context, and the objects made in it."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.objects: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.releases: list[Callable[[], None]] = []
        self.call("cuInit", 0)
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.library, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed with {status}")

    def make(self, name: str, *arguments: Any) -> c_uint64:
        """Calls a function whose first argument receives a handle."""
        handle = c_uint64()
        self.call(name, byref(handle), *arguments)
        return handle

    def hold(self, resource: str, size: int, release: str, *arguments: Any) -> None:
        """Counts an object, and notes how to release it."""

        def count(sign: int) -> None:
            self.objects[f"cuda_{resource}"] += sign
            self.bytes[f"cuda_{resource}"] += sign * size

        def undo() -> None:
            self.call(release, *arguments)
            count(-1)

        count(1)
        self.releases.append(undo)

    def release(self, count: int) -> None:
        """Releases the newest objects."""
        for _ in range(count):
            self.releases.pop()()

    def load_module(self, number: int) -> None:
        self.hold("module", 0, "cuModuleUnload", self.make("cuModuleLoadData", KERNEL % number))

    def make_one_of_each(self, number: int) -> None:
        self.hold("event", 0, "cuEventDestroy_v2", self.make("cuEventCreate", 0))
        stream = self.make("cuStreamCreate", 1)
        self.hold("stream", 0, "cuStreamDestroy_v2", stream)
        self.hold("stream", 0, "cuStreamDestroy_v2", self.make("cuStreamCreateWithPriority", 1, 0))
        self.make_memory(stream)
        self.make_mappings()
        self.make_arrays()
        self.make_graphs(stream)
        self.load_module(number)
        library = self.make("cuLibraryLoadData", KERNEL % number, None, None, 0, None, None, 0)
        self.hold("library", 0, "cuLibraryUnload", library)

    def make_memory(self, stream: c_uint64) -> None:
        size = c_size_t(MIB)
        for name, *flags in [("cuMemAlloc_v2",), ("cuMemAllocManaged", 1)]:
            self.hold("device_memory", MIB, "cuMemFree_v2", self.make(str(name), size, *flags))
        pooled = self.make("cuMemAllocAsync", size, stream)
        self.hold("device_memory", MIB, "cuMemFreeAsync", pooled, stream)
        pitch = c_size_t()
        rows = self.make("cuMemAllocPitch_v2", byref(pitch), c_size_t(1000), c_size_t(7), 4)
        self.hold("device_memory", pitch.value * 7, "cuMemFree_v2", rows)
        self.hold("host_memory", MIB, "cuMemFreeHost", self.make("cuMemAllocHost_v2", size))
        self.hold("host_memory", MIB, "cuMemFreeHost", self.make("cuMemHostAlloc", size, 0))

        pages = (ctypes.c_char * MIB).from_buffer(mmap.mmap(-1, MIB))
        self.call("cuMemHostRegister_v2", pages, size, 0)
        self.hold("registered_memory", MIB, "cuMemHostUnregister", pages)
        pool = self.make("cuMemPoolCreate", PINNED_ON_DEVICE_0)
        self.hold("memory_pool", 0, "cuMemPoolDestroy", pool)

    def make_mappings(self) -> None:
        """Maps three blocks side by side, unmaps two at once, and keeps the third and its handle."""
        size, zero = c_size_t(2 * MIB), c_uint64(0)
        start = self.make("cuMemAddressReserve", c_size_t(6 * MIB), zero, zero, zero)
        for number in range(3):
            physical = self.make("cuMemCreate", size, PINNED_ON_DEVICE_0, zero)
            address = c_uint64(start.value + number * size.value)
            self.call("cuMemMap", address, size, zero, physical, zero)
            if number < 2:
                self.call("cuMemRelease", physical)
        self.call("cuMemUnmap", start, c_size_t(4 * MIB))
        self.hold("virtual_memory", size.value, "cuMemRelease", physical)
        self.hold("mapped_memory", size.value, "cuMemUnmap", address, size)

    def make_arrays(self) -> None:
        one_float, for_surfaces = 0x20 | 1 << 32, 2
        flat = self.make("cuArrayCreate_v2", (c_uint64 * 3)(64, 32, one_float))
        self.hold("array", 64 * 32 * 4, "cuArrayDestroy", flat)
        deep = self.make("cuArray3DCreate_v2", (c_uint64 * 5)(16, 8, 4, one_float, for_surfaces))
        self.hold("array", 16 * 8 * 4 * 4, "cuArrayDestroy", deep)
        source, plain = (c_uint64 * 18)(0, deep.value), (c_uint64 * 13)()
        texture = self.make("cuTexObjectCreate", source, plain, None)
        self.hold("texture", 0, "cuTexObjectDestroy", texture)
        self.hold("surface", 0, "cuSurfObjectDestroy", self.make("cuSurfObjectCreate", source))

    def make_graphs(self, stream: c_uint64) -> None:
        graph = self.make("cuGraphCreate", 0)
        self.hold("graph", 0, "cuGraphDestroy", graph)
        self.hold("graph", 0, "cuGraphDestroy", self.make("cuGraphClone", graph))
        captured = c_uint64()
        self.call("cuStreamBeginCapture_v2", stream, 0)
        self.call("cuStreamEndCapture", stream, byref(captured))
        self.hold("graph", 0, "cuGraphDestroy", captured)
        self.call("cuStreamBeginCaptureToGraph", stream, graph, None, None, c_size_t(0), 0)
        self.call("cuStreamEndCapture", stream, byref(c_uint64()))
        executable = self.make("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.hold("graph_exec", 0, "cuGraphExecDestroy", executable)
