"""The progress bar of a long run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2


@contextmanager
def progress_bar(show: bool | None) -> Iterator[Callable[[int], None] | None]:
    """Yields what to tell how many fits are running. With `show=None`, only a long run on a terminal draws a bar."""
    if show is False:
        yield None
        return
    from tqdm.auto import tqdm

    delay = 0 if show else _QUIET_SECONDS
    with tqdm(total=0, desc="Fitting", unit=" fits", delay=delay, disable=False if show else None, leave=False) as bar:
        started = finished = 0

        def tick(running: int) -> None:
            nonlocal started, finished
            bar.total = started = max(started, finished + running)  # each round of the search adds fits
            bar.update(started - running - finished)
            finished = started - running

        yield tick
