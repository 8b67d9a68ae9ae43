"""Checks hipleak on an NVIDIA GPU with PyTorch, in about six minutes.

Usage, as root: python3 check.py HIPLEAK [counts | verdicts | gate | overhead]...
"""

from __future__ import annotations

import json
import linecache
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

HIPLEAK = str(Path(sys.argv[1]).resolve()) if len(sys.argv) > 1 else sys.exit(__doc__)
WORKLOADS = [sys.executable, "-B", str(Path(__file__).with_name("workloads.py"))]
# Healthy workloads are watched for longer than a leak may take to be called.
VERDICT_SECONDS, WATCH_SECONDS = 180, 200
ROUNDS = 6
failures: list[str] = []


def expect(holds: bool, words: str) -> None:
    print("ok  " if holds else "FAIL", words, flush=True)
    if not holds:
        failures.append(words)


def wait_for(condition: Callable[[], object], seconds: float = 20) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


@contextmanager
def running(*command: str, **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Workload:
    def __init__(self, stack: ExitStack, name: str) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.name, self.process = name, stack.enter_context(running(*WORKLOADS, name, **pipes))

    def hear(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())

    def nudge(self) -> None:
        print(file=self.process.stdin, flush=True)


class Daemon:
    def __init__(self, stack: ExitStack, *options: str) -> None:
        self.state = "--state-dir=" + stack.enter_context(tempfile.TemporaryDirectory())
        serve = [HIPLEAK, "serve", self.state, "--web.listen-address=127.0.0.1:0", *options]
        stack.enter_context(running(*serve))
        if not wait_for(lambda: self.ask("status")):
            sys.exit("hipleak did not start; run `hipleak doctor`")

    def ask(self, *question: str) -> str:
        command = [HIPLEAK, *question, self.state]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def report(self, workload: Workload) -> Any:
        return json.loads(self.ask("report", str(workload.process.pid), "--format=json") or "{}")

    def resources(self, workload: Workload) -> dict[str, Any]:
        return {used["resource"]: used for used in self.report(workload).get("resources", [])}

    def leaks(self, workload: Workload) -> set[str]:
        resources = self.resources(workload).items()
        return {name for name, used in resources if used["state"] == "leaking"}

    def expect_levels(self, workload: Workload, words: str, wanted: dict[str, Any]) -> None:
        """`wanted` has the objects and bytes of some resources."""

        def differences() -> dict[str, Any]:
            resources = self.resources(workload).items()
            seen = {n: (u["outstanding"], u["outstanding_bytes"] or 0) for n, u in resources}
            return {n: (seen.get(n), level) for n, level in wanted.items() if seen.get(n) != level}

        exact = wait_for(lambda: not differences())
        expect(exact, words if exact else f"{words}; seen and wanted: {differences()}")


def check_counts(stack: ExitStack) -> None:
    daemon = Daemon(stack)
    every, events = Workload(stack, "every-resource"), Workload(stack, "kept-events")
    for _ in range(3):
        own = every.hear()
        wanted = {name: (count, own["bytes"][name]) for name, count in own["objects"].items()}
        daemon.expect_levels(every, f"{len(wanted)} resources are exact: {own['stage']}", wanted)
        every.nudge()
    events.hear()
    daemon.expect_levels(events, "10,000 kept events read 10,000", {"cuda_event": (10_000, 0)})


def check_verdicts(stack: ExitStack) -> None:
    daemon = Daemon(stack)
    leaks = {"event-leak": "cuda_event"}
    workloads = [Workload(stack, name) for name in [*leaks, "decode", "first-uses"]]
    start = time.monotonic()
    called: dict[str, dict[str, float]] = {workload.name: {} for workload in workloads}
    while (elapsed := time.monotonic() - start) < WATCH_SECONDS:
        for workload in workloads:
            for resource in daemon.leaks(workload):
                called[workload.name].setdefault(resource, round(elapsed))
        time.sleep(1)
    for workload in workloads:
        found, leak = called[workload.name], leaks.get(workload.name)
        traced = workload.process.poll() is None and bool(daemon.resources(workload))
        right = found.get(leak, WATCH_SECONDS) <= VERDICT_SECONDS if leak else not found
        expect(
            traced and right, f"{workload.name}: seconds until called leaking: {found or 'never'}"
        )
    sites = daemon.resources(workloads[0]).get("cuda_event", {}).get("sites", [])
    frames = [frame for site in sites[:1] for frame in site["frames"]]
    own: Any = next((frame for frame in frames if frame["file"] == WORKLOADS[-1]), {})
    line = linecache.getline(WORKLOADS[-1], own.get("line") or 0).strip()
    expect(line == "kept[-1].record()", f"the leak's line: {line}")
    print(daemon.ask("status"))


def check_gate(_: ExitStack) -> None:
    for name, code in [("short-event-leak", 3), ("new-kernels", 3), ("short-decode", 0)]:
        command = [HIPLEAK, "run", "--", *WORKLOADS, name]
        quiet = subprocess.DEVNULL
        ended = subprocess.run(command, stdin=quiet, stdout=quiet, check=False).returncode
        expect(ended == code, f"`hipleak run` on {name} exits {ended}")


def measure_overhead(stack: ExitStack) -> None:
    """Times tokens that make events against neighbours that do not, traced and untraced.

    Drift cancels within each pair, and the events' own cost between traced and untraced.
    """
    workload = Workload(stack, "timed-decode")
    workload.hear()
    extra: dict[bool, list[float]] = {True: [], False: []}
    plain: dict[bool, list[float]] = {True: [], False: []}

    def turn(traced: bool) -> int:
        workload.nudge()
        times = workload.hear()
        extra[traced] += [1e6 * (new - kept) for new, kept in zip(times["new"], times["kept"])]
        plain[traced] += [1e6 * kept for kept in times["kept"]]
        return int(times["tokens"]) * len(times["new"])

    def estimate() -> float:
        with ExitStack() as tracing:
            daemon = Daemon(tracing, "--log-level=warn")
            tokens = turn(True)

            def has_counted() -> bool:
                made = daemon.resources(workload).get("cuda_event", {}).get("acquired")
                return bool(made == 2 * tokens)

            expect(wait_for(has_counted), f"the events of {tokens} tokens were counted")
            return 1e6 * float(daemon.report(workload).get("overhead_seconds", 0)) / tokens

    estimates = []
    for _ in range(ROUNDS):
        turn(False)
        estimates.append(estimate())
    token = median(plain[False])
    added = median(extra[True]) - median(extra[False])
    error = math.hypot(*(error_of_median(values) for values in extra.values()))
    print(f"decode: {token:.0f} µs a token untraced")
    print(f"probes add {added:.1f} ± {error:.1f} µs, {added / token:.2%}")
    print(f"hipleak estimates {median(estimates):.1f} µs")
    print(f"with no probed call, a traced token takes {median(plain[True]) / token - 1:+.2%}")


def error_of_median(values: list[float]) -> float:
    """Half the width of the 95% confidence interval."""
    ordered, middle, reach = sorted(values), len(values) // 2, round(math.sqrt(len(values)))
    return (ordered[middle + reach] - ordered[middle - reach]) / 2


PARTS: dict[str, Callable[[ExitStack], None]] = {
    "counts": check_counts,
    "verdicts": check_verdicts,
    "gate": check_gate,
    "overhead": measure_overhead,
}


def main() -> None:
    names = sys.argv[2:] or list(PARTS)
    if not set(names) <= set(PARTS):
        sys.exit(__doc__)
    for name in names:
        with ExitStack() as stack:
            PARTS[name](stack)
    sys.exit(f"{len(failures)} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
