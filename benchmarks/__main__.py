"""Time torchgmm beside its peers, check that their answers agree, and compare with the targets."""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import counts, defaults, gpu, iterations, large, latent_classes, many, many_sets, optima, sweeps, wide
from benchmarks.bench import Bench
from benchmarks.workers import Failure

ROWS = {
    **dict.fromkeys(("S1", "S2", "S3", "S4"), sweeps.against_mclust),
    **dict.fromkeys(("S5", "S6"), iterations.whole_grid),
    **dict.fromkeys(defaults.LARGE, defaults.large_table),
    "L4": defaults.missing_cells,
    "typo": defaults.typo,
    "counts": counts.compare,
    "S7": sweeps.million_rows,
    **dict.fromkeys(iterations.FITS, iterations.one_fit),
    **dict.fromkeys(many.FIXED, many.fixed_fits),
    "W1": many.intents,
    **dict.fromkeys(("W2", "W3"), many.memory),
    "M1": many_sets.against_a_loop,
    "M2": many_sets.bootstrap_test,
    "D1": latent_classes.against_polca,
    "items": latent_classes.many_rows,
    "scaling": large.scaling,
    "memmap": large.memmap,
    "optima": optima.compare,
    "wide": wide.default_answers,
}
SETS = {"cpu": [row for row in ROWS if row not in gpu.ROWS]}


def measure(bench: Bench, row: str) -> None:
    bench.row, started = row, time.perf_counter()
    try:
        ROWS[row](bench, row)
    except Failure as failure:
        bench.say(f"not measured: {failure}", met=False)
    bench.write(f"  [{row} took {time.perf_counter() - started:.0f} s]")


def _arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"any of {', '.join(ROWS)}; cpu; or gpu alone, for all GPU checks and timings within --minutes"
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{choices} (default: all rows that can run here)")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the workloads, to try the harness quickly")
    parser.add_argument("--device", default="cuda", help="for the GPU rows: cuda (the default), or simulated")
    parser.add_argument("--minutes", type=float, default=gpu.MINUTES, help="the time limit of gpu (%(default)s)")
    parser.add_argument("--out", type=Path, help="a file that also gets each line at once (for gpu: gpu-report.txt)")
    args = parser.parse_args(words)
    if args.rows == ["gpu"]:
        args.out = args.out or Path("gpu-report.txt")
    elif unknown := set(args.rows) - {*ROWS, *SETS}:
        parser.error(f"unknown rows {sorted(unknown)}; choose {choices}")
    if not 0 < args.scale <= 1:
        parser.error("--scale is a share of the full size: give a number above 0 and at most 1")
    return args


def main(words: list[str] | None = None) -> int:
    args, began = _arguments(words), time.perf_counter()
    os.environ.pop("TORCHGMM_KERNELS", None)  # only the worker that is meant to use them may see it
    with TemporaryDirectory() as folder, Bench(Path(folder), args.scale, args.device, args.out) as bench:
        rows = list(dict.fromkeys(row for name in args.rows or ROWS for row in SETS.get(name, [name])))
        if not bench.describe_machine() and (skipped := [row for row in rows if row in ("gpu", *gpu.ROWS)]):
            bench.write(f"No GPU, so not run: {', '.join(skipped)}. To rehearse: --device simulated --scale 0.01")
            rows = [row for row in rows if row not in skipped]
        if rows == ["gpu"]:
            gpu.run(bench, args.minutes - (time.perf_counter() - began) / 60, measure)
        else:
            for row in rows:
                measure(bench, row)
        missed = list(dict.fromkeys(row for row, met in bench.verdicts if not met))
        text = f"\n{sum(met for _, met in bench.verdicts)} of {len(bench.verdicts)} targets and checks met"
        text += f" in {time.perf_counter() - began:.0f} s."
        bench.write(text + (f" Not all met in: {', '.join(missed)}." if missed else ""))
    return int(bool(missed) or not rows)


if __name__ == "__main__":
    sys.exit(main())
