"""The programs that check.py traces. Each prints a line of JSON when it has something to say."""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Callable

from driver import Driver

TOKENS = 32


def say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def every_resource() -> None:
    """Reports its own totals at each stage, and waits for a line before the next."""
    driver = Driver()

    def stage(name: str) -> None:
        say(stage=name, objects=driver.objects, bytes=driver.bytes)
        sys.stdin.readline()

    driver.make_one_of_each(0)
    each = len(driver.releases)
    for number in range(1, 10):
        driver.make_one_of_each(number)
    stage("made")
    driver.release(6 * each)
    stage("partly released")
    driver.call("cuDevicePrimaryCtxRelease_v2", 0)
    ended = "event stream host_memory registered_memory array texture surface module"
    for resource in ended.split():
        driver.objects[f"cuda_{resource}"] = driver.bytes[f"cuda_{resource}"] = 0
    # Stream-ordered memory outlasts the context.
    driver.objects["cuda_device_memory"], driver.bytes["cuda_device_memory"] = 4, 4 << 20
    stage("context released")


def new_kernels() -> None:
    driver = Driver()
    for number in range(300):
        driver.load_module(number)
        time.sleep(0.05)


def keep_events(count: int, per_second: float) -> None:
    import torch

    kept = []
    torch.cuda.init()
    start = time.monotonic()
    for number in range(count):
        kept.append(torch.cuda.Event(enable_timing=True))
        kept[-1].record()
        time.sleep(max(0, start + number / per_second - time.monotonic()))
    say()
    sys.stdin.readline()


def decoder() -> Callable[[list[bool]], list[float]]:
    """Returns a function that serves one request, and gives the seconds of each token.

    It is told whether each token gets new events, which are the loop's only probed calls.
    """
    import torch
    from torch.nn import functional

    width, heads, vocabulary = 1024, 16, 32000
    torch.set_grad_enabled(False)

    def weights(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device="cuda", dtype=torch.float16) / rows**0.5

    table = weights(width, vocabulary)
    shapes = [(width, 3 * width), (width, 4 * width), (4 * width, width)]
    layers = [[weights(*shape) for shape in shapes] for _ in range(8)]

    def step(token: torch.Tensor, caches: list[torch.Tensor]) -> torch.Tensor:
        state = table.T[token]
        for index, (attend, up, down) in enumerate(layers):
            new = (functional.layer_norm(state, (width,)) @ attend).view(3, 1, heads, 1, -1)
            cache = caches[index] = torch.cat([caches[index], new[1:]], dim=3)
            state = state + functional.scaled_dot_product_attention(new[0], *cache).view(1, -1)
            state = state + functional.gelu(functional.layer_norm(state, (width,)) @ up) @ down
        return (state @ table).argmax(dim=1)

    def events() -> list[torch.cuda.Event]:
        return [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    kept = events()

    def request(new_events: list[bool]) -> list[float]:
        token = torch.zeros(1, dtype=torch.long, device="cuda")
        caches = [table.new_zeros(2, 1, heads, 0, width // heads) for _ in layers]
        times = [time.perf_counter()]
        for new in new_events:
            start, end = events() if new else kept
            start.record()
            token = step(token, caches)
            token.to("cpu", non_blocking=True)
            end.record()
            end.synchronize()
            times.append(time.perf_counter())
        return [after - before for before, after in itertools.pairwise(times)]

    request([False] * TOKENS)
    return request


def decode(seconds: float) -> None:
    request, end = decoder(), time.monotonic() + seconds
    say()
    while time.monotonic() < end:
        request([True] * TOKENS)


def timed_decode() -> None:
    """For each line of input, times neighbouring runs of four tokens with and without new events."""
    request = decoder()
    say()
    for _ in sys.stdin:
        times: dict[bool, list[float]] = {True: [], False: []}
        for first in [True, False] * 100:
            runs = [first, not first, not first, first] * (TOKENS // 16)
            seconds = request([new for new in runs for _ in range(4)])
            for run, new in enumerate(runs):
                # A run's first token ends the events of the run before.
                times[new].append(sum(seconds[4 * run + 1 : 4 * run + 4]) / 3)
        say(new=times[True], kept=times[False], tokens=4)


def first_uses() -> None:
    """Meets new kernels in two bursts, each of which loads modules once, and works on."""
    import torch

    values = torch.rand(256, 256, device="cuda")
    bursts = {20: [torch.sort, torch.fft.fft2, torch.erf], 70: [torch.linalg.inv, torch.unique]}
    in_use: list[Callable[..., object]] = [torch.sin]
    say()
    for second in itertools.count():
        in_use += bursts.get(second, [])
        for operation in in_use:
            operation(values)
        time.sleep(1)


WORKLOADS: dict[str, Callable[[], None]] = {
    "every-resource": every_resource,
    "new-kernels": new_kernels,
    "kept-events": lambda: keep_events(10_000, 10_000),
    "event-leak": lambda: keep_events(1_000_000, 3_000),
    "short-event-leak": lambda: keep_events(1_500, 100),
    "decode": lambda: decode(3600),
    "short-decode": lambda: decode(20),
    "timed-decode": timed_decode,
    "first-uses": first_uses,
}

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]]()
