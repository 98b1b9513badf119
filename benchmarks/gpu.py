"""`python -m benchmarks gpu`: every check and timing that needs a GPU, most important first, within a time limit.

It needs pytest, and no Pyro, peer, network or git history. With `--device simulated` it is rehearsed without a GPU.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

from benchmarks.bench import Bench
from benchmarks.workers import ROOT
from benchmarks.workloads import LAYOUTS

MINUTES = 7.5
ROWS = ["S7", "S6", "G1", "G2", "G3", "G4"]
CHECKS = {
    "the torch routes against the reference": ["tests/e_step/test_contract.py", "-k", "cuda"],
    "every public call against the CPU": ["tests/devices/test_calls.py", "-k", "real_gpu"],
    "the kernels against the reference": ["tests/e_step/test_contract.py", "-k", "kernels"],
}
_CHECKS_SHARE = 0.35  # of the time
_PREPARING = 20  # seconds that a row may spend on its data before any limit can stop it


def _pytest(bench: Bench, selection: list[str]) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--no-header", "--tb=short", "--maxfail=20"]
    if not bench.rehearsal:
        return command + selection
    if "kernels" in selection:  # without a GPU, only Triton's interpreter can run them
        return [*command, "tests/e_step/test_kernels.py", "-k", "interpreter"]
    return [*command, "-p", "tests.devices.rehearsal", f"--share={bench.scale}", *selection]


def run_checks(bench: Bench, checks: Mapping[str, list[str]], limit: float) -> None:
    """Side by side, since nothing is timed meanwhile. A check that fails or is cut short shows its whole output."""
    bench.row, end = "checks", time.monotonic() + limit
    bench.title("on the simulated device" if bench.rehearsal else "on the GPU")
    with ExitStack() as stack:
        running = {}
        for number, (name, selection) in enumerate(checks.items()):
            log = stack.enter_context((bench.folder / f"check{number}.txt").open("w+"))
            options = {"cwd": ROOT, "stdout": log, "stderr": log, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
            running[name] = stack.enter_context(subprocess.Popen(_pytest(bench, selection), **options)), log
        for name, (process, log) in running.items():
            try:
                process.wait(max(end - time.monotonic(), 0))
                ending = ""
            except subprocess.TimeoutExpired:
                process.kill()
                ending = f"stopped after {limit:.0f} s"
            log.seek(0)
            lines = log.read().splitlines() or ["no output"]
            passed = process.wait() == 0 and "passed" in lines[-1]  # with every test skipped, nothing is shown
            bench.say(f"{name}: {ending or lines[-1]}", passed)
            if not passed:
                bench.write("\n".join(lines))


def schedule(bench: Bench, rows: list[str], end: float) -> Iterator[str]:
    """Every row on separated clusters, and then on overlapping ones, each with its share of the time that is left."""
    for layout in LAYOUTS:
        for place, row in enumerate(rows):
            now = time.monotonic()
            if end - now < _PREPARING:
                bench.row = row
                bench.say(f"{row}, {layout}: not run, for lack of time", met=False)
                continue
            bench.layouts = (layout,)
            bench.deadline = now + (end - now) * min(2 / (len(rows) - place), 1)
            yield row


def run(bench: Bench, minutes: float, measure: Callable[[Bench, str], None]) -> None:
    end = time.monotonic() + 60 * minutes
    run_checks(bench, CHECKS, 60 * minutes * _CHECKS_SHARE)
    for row in schedule(bench, ROWS, end):
        measure(bench, row)
