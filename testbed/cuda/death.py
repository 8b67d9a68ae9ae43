"""On an NVIDIA GPU: a large model loads, then a PyTorch leak fills the GPU in six minutes.

Usage: death.py HIPLEAK FOLDER [COMMAND...]

Each COMMAND is a healthy workload to run beside them. FOLDER gets the recording and the report.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LIFE = 360
LOADING = 100
MIB = 1 << 20


def load(folder: Path) -> None:
    """Maps shard after shard and copies it to the GPU, up to four fifths of its memory."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    shard = str(folder / "shard.safetensors")
    save_file({str(n): torch.zeros(64 * MIB, dtype=torch.uint8) for n in range(64)}, shard)
    free, total = torch.cuda.mem_get_info()
    shards, weights = int((free - total / 5) / (4096 * MIB)), []
    start = time.monotonic()
    for _ in range(shards):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                weights.append(file.get_tensor(name).cuda())
                time.sleep(max(0, start + len(weights) * LOADING / (64 * shards) - time.monotonic()))
    time.sleep(10)


def leak() -> None:
    """Sums its losses with their graphs, until the GPU is full."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).cuda()
    free, _ = torch.cuda.mem_get_info()
    start, total = time.monotonic(), torch.zeros((), device="cuda")
    while True:
        total = total + model(torch.randn(2048, 512, device="cuda")).square().mean()
        time.sleep(max(0, start + torch.cuda.memory_reserved() / free * LIFE - time.monotonic()))


def smi_vram() -> dict[int, int]:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return {int(pid): int(mib) * MIB for pid, mib in rows}


def main(hipleak: str, folder: Path, commands: list[str], scratch: str) -> bool:
    os.environ["HIPLEAK_STATE_DIR"] = scratch + "/state"
    daemon = subprocess.Popen([hipleak, "serve", "--web.listen-address=127.0.0.1:0", f"--record={folder}/recording"])
    time.sleep(5)
    healthy = [subprocess.Popen("exec " + line, shell=True, cwd=scratch, stdout=subprocess.DEVNULL) for line in commands]
    alarms: set[str] = set()
    errors: list[float] = []
    readings: list[dict[int, int]] = []

    def follow(mode: str) -> tuple[int, float, float | None]:
        """Runs one mode to its end. Returns its pid, its life, and when it was first critical."""
        start, critical = time.monotonic(), None
        child = subprocess.Popen([sys.executable, __file__, mode, scratch])
        while child.poll() is None:
            time.sleep(2)
            status = ask("status", "--json")
            readings.append(smi_vram())
            for process in status["processes"]:
                pid, vram = process["pid"], process["footprint"]["vram"]
                if pid == child.pid and mode == "leak":
                    critical = critical or (time.monotonic() - start if process["critical"] else None)
                elif process["critical"] or process["state"] == "leaking":
                    alarms.add(f"{process['comm']} {pid}")
                # hipleak's figure is up to two samples old, so only a level one can be compared.
                recent = {reading.get(pid, 0) for reading in readings[-8:]}
                if vram and len(readings) >= 8 and len(recent) == 1 and 0 not in recent:
                    errors.append(abs(vram["value"] / recent.pop() - 1))
        return child.pid, time.monotonic() - start, critical

    def ask(*words: str) -> Any:
        return json.loads(subprocess.check_output([hipleak, *words]))

    try:
        follow("load")
        pid, life, critical = follow("leak")
        time.sleep(7)
        report = ask("report", str(pid), "--format", "json")
        (folder / "report.md").write_bytes(subprocess.check_output([hipleak, "report", str(pid)]))
        subprocess.run([hipleak, "status"], check=True)
    finally:
        for process in healthy:
            process.terminate()
        time.sleep(15)
        holders = subprocess.getoutput("grep -slx hipleak-nvml /proc/[0-9]*/comm").split()
        daemon.terminate()
        daemon.wait()
    errors.sort()
    print(f"critical after {critical} s of {life:.0f} s; death: {report['death']}; caller: {report['caller']}")
    print(f"other alarms: {alarms or 'none'}; NVML helpers left: {len(holders)}")
    print(f"VRAM against nvidia-smi, {len(errors)} readings: median {errors[len(errors) // 2]:.2%}, worst {errors[-1]:.2%}")
    in_time = critical is not None and critical <= 240
    return in_time and (report["death"] or {}).get("limit") == "vram" and not alarms and not holders


if __name__ == "__main__":
    if sys.argv[1:2] == ["load"]:
        load(Path(sys.argv[2]))
    elif sys.argv[1:2] == ["leak"]:
        leak()
    elif len(sys.argv) < 3:
        sys.exit(__doc__)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not main(os.path.abspath(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:], temporary))
