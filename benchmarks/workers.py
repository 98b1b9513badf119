"""One process for each library, kept from row to row, so that a crash or a hang costs only one figure."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from typing import Any

OURS, OURS_WITH_KERNELS = "torchgmm", "torchgmm+kernels"
RELEASE, _RELEASE_COMMIT = "torchgmm 0.2.0", "f83f4b4"
ROOT = Path(__file__).parents[1]
ENVIRONMENTS = {
    OURS: {},
    OURS_WITH_KERNELS: {"TORCHGMM_KERNELS": "1"},
    "gmmx": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # or JAX takes the GPU's memory from the others
}


class Failure(Exception):
    """Why there is no figure: missing, hung or crashed."""


def release_archive(folder: Path) -> Path:
    """The last release's package, from git history, as a zip file that Python can import."""
    path = folder / "release.zip"
    try:
        command = ["git", "archive", f"--output={path}", _RELEASE_COMMIT, "torchgmm"]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise Failure(f"missing (it needs git, and a clone that has commit {_RELEASE_COMMIT})") from None
    return path


def _set_up(name: str, package: Path | None) -> None:
    if package:
        sys.path.insert(0, str(package))
    os.environ.update(ENVIRONMENTS.get(name, {}))
    warnings.simplefilter("ignore")  # peers warn that a run of three iterations has not converged


def _call(on_simulated_device: bool, function: Callable[..., Any], *args: Any) -> Any:
    if on_simulated_device:
        from tests.devices.simulated import simulated
    try:
        with simulated() if on_simulated_device else nullcontext():
            return function(*args)
    finally:
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # the next library needs the GPU's memory


class Worker:
    """With `package`, the process imports from there first."""

    def __init__(self, name: str, package: Path | None = None, on_simulated_device: bool = False) -> None:
        self.name, self.package, self.on_simulated_device = name, package, on_simulated_device
        self.deadline = math.inf
        self.pool: ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., Any], *args: Any, limit: float = 300) -> Any:
        if (limit := min(limit, self.deadline - time.monotonic())) <= 0:
            raise Failure("not run, for lack of time")
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (self.name, self.package))
            self.pid = self.pool.submit(os.getpid).result()
        try:
            return self.pool.submit(_call, self.on_simulated_device, function, *args).result(limit)
        except ModuleNotFoundError as error:
            raise Failure(f"missing (no module {error.name})") from None
        except TimeoutError:
            os.kill(self.pid, signal.SIGKILL)
            self.close()
            raise Failure(f"stopped (no answer in {limit:.0f} s)") from None
        except BrokenProcessPool:
            self.close()
            raise Failure("crashed (its process died)") from None
        except Exception as error:
            raise Failure(f"crashed ({type(error).__name__}: {' '.join(str(error).split())[:120]})") from error

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown()
            self.pool = None


def timed(run: Callable[[], Any], budget: float = 0.6, most: int = 5) -> tuple[float, Any]:
    """The least time of as many runs as start within `budget` seconds, and the last one's answer."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < most):
        began = time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - began)
    return min(times), answer
