"""What the rows of one run share: the workers, the hardware's measured limits, and the report."""

import math
import platform
from pathlib import Path
from typing import Any, Self

from benchmarks import hardware
from benchmarks.workers import OURS, OURS_WITH_KERNELS, RELEASE, Worker, release_archive
from benchmarks.workloads import LAYOUTS

NO_SLOWER = 0.9  # the least speed, beside the last release's, of the rows that it already did well


class Bench:
    def __init__(self, folder: Path, scale: float, gpu: str, report: Path | None = None) -> None:
        self.folder, self.scale, self.report = folder, scale, report
        self.rehearsal = gpu == "simulated"
        self.gpu = "cuda" if self.rehearsal else gpu
        self.row, self.layouts = "", LAYOUTS
        self.deadline = math.inf  # on the monotonic clock, for all work of the workers
        if report:
            report.write_text("")
        self.verdicts: list[tuple[str, bool]] = []
        self._workers: dict[str, Worker] = {}
        self._limits: dict[tuple[str, str], hardware.Limits] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for worker in self._workers.values():
            worker.close()

    def worker(self, name: str = OURS) -> Worker:
        if name not in self._workers:
            self._workers[name] = Worker(
                name, release_archive(self.folder) if name == RELEASE else None, self.rehearsal
            )
        self._workers[name].deadline = self.deadline
        return self._workers[name]

    def ours(self, gpu: bool) -> list[str]:
        """A rehearsal leaves out the kernels, which Triton's interpreter would take hours over."""
        return [OURS, OURS_WITH_KERNELS] if gpu and not self.rehearsal else [OURS]

    def rows(self, full: int, least: int = 500) -> int:
        return min(full, max(least, round(full * self.scale)))

    def describe_machine(self) -> bool:
        """Print what the figures are of, and say whether the GPU rows can run."""
        description, has_cuda = self.worker().run(hardware.describe)
        self.write(f"{platform.system()} {platform.machine()}, {description}")
        if self.rehearsal:
            self.write("This is a rehearsal on a simulated device, so its times mean nothing.")
        if self.scale < 1:
            self.write(f"Workloads are shrunk to {self.scale:g} of their size, and the targets are for the full size.")
        return has_cuda or self.gpu == "cpu"

    def floor(self, flops: float, size: float, dtype: str, device: str) -> float:
        """The seconds that this hardware needs for `flops` in matrix products, or to read `size` bytes."""
        if (dtype, device) not in self._limits:
            limits = self._limits[dtype, device] = self.worker().run(
                hardware.measure, dtype, "cpu" if self.rehearsal else device
            )
            self.say(f"({device}, {dtype}: {limits.flops / 1e12:.3g} TFLOP/s, {limits.bandwidth / 1e9:.0f} GB/s)")
        limits = self._limits[dtype, device]
        return max(flops / limits.flops, size / limits.bandwidth)

    def write(self, text: str) -> None:
        print(text, flush=True)
        if self.report:
            with self.report.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def title(self, text: str) -> None:
        self.write(f"\n{self.row}  {text}")

    def say(self, text: str, met: bool | None = None) -> None:
        """One line of the report; with `met`, a target or a check."""
        if met is not None:
            self.verdicts.append((self.row, bool(met)))
            text += "  [met]" if met else "  [MISSED]"
        self.write(f"  {text}")

    def beside_release(self, ours: float, theirs: float, target: float | None) -> None:
        """One line on two times, with the least ratio that will do."""
        text = f"{RELEASE:17} {duration(theirs):>9}  now {theirs / ours:.2f}× as fast"
        self.say(f"{text}; target {target:g}×" if target else text, theirs >= target * ours if target else None)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
