"""What `headway run` shows: a live view on a terminal, and one plain line for each step in a pipe."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from headway.cli.progress import Pace, Step

_BARS = "▁▂▃▄▅▆▇█"


@contextmanager
def _reader_may_leave(stream: TextIO) -> Iterator[None]:
    """A reader that leaves, as `head` or a closed terminal does, must not disturb the run or its exit status."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write_line(line: str, stream: TextIO) -> None:
    with _reader_may_leave(stream):
        print(line, file=stream, flush=True)


class Display:
    def __init__(self, steps: int, done: int) -> None:
        self._steps = steps
        self._done = done
        self._pace = Pace()
        self._figures: dict[str, str] = {}
        self._rewards: deque[float] = deque(maxlen=60)
        self._loading: Sequence[str] = ()
        self._spinner = Spinner("dots")
        console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=console, auto_refresh=False) if sys.stdout.isatty() else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            with _reader_may_leave(sys.stdout):
                self.waiting_for(())
                self._live.stop()

    def say(self, message: str) -> None:
        if self._live:
            with _reader_may_leave(sys.stdout):
                self._live.console.print(message, soft_wrap=True)
        else:
            write_line(message, sys.stderr)

    def waiting_for(self, services: Sequence[str]) -> None:
        changed, self._loading = services != self._loading, services
        if changed or services:
            self._redraw()

    def show(self, step: Step) -> None:
        self._done = step["step"]
        self._pace.add(step)
        self._rewards.append(step["reward"])
        self._figures = {
            "reward": f"{step['reward']:.3f}",
            "tokens/s": f"{self._pace.tokens_per_second:.1f}",
            "staleness": "-" if step["staleness"] is None else f"{step['staleness']:.3f}",
            "async ratio": f"{step['async_ratio']:.2f}",
            "time left": str(timedelta(seconds=round(self._pace.seconds_for(self._steps - self._done)))),
        }
        troubles = _troubles(step)
        if self._live:
            if troubles:
                self.say(f"step {self._done}: {', '.join(troubles)}")
            self._redraw()
            return
        figures = [f"{name} {value}" for name, value in self._figures.items()]
        write_line("  ".join([f"step {self._done}/{self._steps}", *figures, *troubles]), sys.stdout)

    def _redraw(self) -> None:
        if self._live:
            with _reader_may_leave(sys.stdout):
                self._live.update(self._view(), refresh=True)

    def _view(self) -> RenderableType:
        bar = Table.grid(padding=(0, 2))
        bar.add_row(f"step {self._done}/{self._steps}", ProgressBar(self._steps, self._done, width=48))
        parts: list[RenderableType] = [bar]
        if self._figures:
            table = Table(*self._figures, box=None, padding=(0, 3, 0, 0), header_style="dim")
            table.add_row(*self._figures.values(), style="bold")
            low, high = min(self._rewards), max(self._rewards)
            curve = "".join(_BARS[round(7 * (each - low) / (high - low or 1))] for each in self._rewards)
            parts += [table, Text.assemble(("reward ", "dim"), (curve, "green"), (f" {low:.2f} to {high:.2f}", "dim"))]
        if self._loading:
            self._spinner.update(text=Text(f"Loading: {', '.join(self._loading)}"))
            parts.append(self._spinner)
        return Group(*parts)


def _troubles(step: Step) -> list[str]:
    notes = {
        f"{step['skipped_groups']} skipped (see groups.jsonl)": step["skipped_groups"],
        f"{step['reward_error_share']:.0%} of answers got no reward (see logs/)": step["reward_error_share"],
        "no update: the gradient was not finite": step["update_skipped"],
    }
    return [note for note, applies in notes.items() if applies]
