"""How far a run's progress figure is from the part of its wall time that has really passed.

python experiments/progress_figure.py [INPUT] [--budget 1m] [--rounds 3]

Each round is a fresh run, and then the same again on its journal with two more validations.
"""

import argparse
import statistics
import tempfile
import time
from unittest.mock import patch

from rich.console import Console

from raysearch import api
from raysearch.progress import Progress, Reading


def gaps(source: str | None, **options: object) -> tuple[float, float, float, float]:
    """The wall time; the figure's largest and mean gap; the mean error of the time left over the whole."""
    progress, seen = Progress(Console(quiet=True)), list[tuple[float, Reading]]()
    with (
        patch.object(api, "_progress", lambda: progress),
        progress.watched(lambda reading: seen.append((time.monotonic(), reading))),
    ):
        api.run(source, **options)
    start, end = seen[0][0], time.monotonic()
    figure = [abs(each.fraction - (at - start) / (end - start)) for at, each in seen]
    left = [abs(each.left_s - (end - at)) / (end - start) for at, each in seen if each.left_s is not None]
    print("  " + ", ".join(f"{step} {seconds:.0f} s" for step, seconds in progress.took_s.items()))
    return end - start, max(figure), statistics.mean(figure), statistics.mean(left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?")
    parser.add_argument("--budget")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    found = {"fresh": [], "resumed": []}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as work_dir:
            for rows, validate in zip(found.values(), (4, 6), strict=True):
                rows.append(gaps(args.input, work_dir=work_dir, validate=validate, budget=args.budget))
    for name, rows in found.items():
        wall_s, largest, mean, left = map(statistics.median, zip(*rows, strict=True))
        print(
            f"{name}, median of {len(rows)}: {wall_s:.0f} s. Off by at most {100 * largest:.0f} "
            f"points and by {100 * mean:.0f} on average, and the time left by {left:.0%} of the whole"
        )


if __name__ == "__main__":
    main()
