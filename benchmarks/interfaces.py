"""Every feature through the library, the command line and pytest, as ratios to its floor.

A process's floor is the feature's, plus a process that only imports the frameworks and loads the
two models, or only imports NumPy if the feature needs no model.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import cache, partial

from common import seconds
from features import FEATURES, Subject

import parity

STARTS = {
    "numpy": "import numpy",
    "frameworks": "import torch, mindspore",
    "models": """
import parity
from parity.harness.cases import Case
from parity_models.{name} import PORT
parity.use_device("cpu")
parity.load_weights(*Case(PORT, {is_large}).build_unloaded()[:2], rules="mapping.toml")
""",
}
QUICKEST = "import gc, os\ngc.disable()\n{}\nos._exit(0)"
"""Collecting garbage among the frameworks' objects takes a third of such a process's time."""
ENOUGH, SLOW = 1.5, 10
"""Seconds: of all calls, after three; and of one call that is not repeated."""


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(arguments)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def typical(measure):
    """The median of warm calls, or a slow feature's only one."""
    times = [measure()]
    while times[0] < SLOW and len(times) < 15 and (len(times) < 3 or sum(times) < ENOUGH):
        times.append(measure())
    return statistics.median(times[1:] or times)


def rows(subject, names, interfaces):
    @cache
    def floor(name):
        return typical(partial(FEATURES[name].floor, subject))

    @cache
    def start(kind):
        code = QUICKEST.format(STARTS[kind].format(**vars(subject)))
        return min(seconds(partial(run, "-c", code)) for _ in range(3))

    def cell(taken, least):
        return f"{taken / least:.2f} ({taken:.3g} s)"

    for name in names:
        feature, cells = FEATURES[name], dict.fromkeys(("library", "command", "pytest"), "")
        if subject.is_large and not feature.has_large:
            continue
        if feature.library and "library" in interfaces:
            taken = typical(partial(seconds, partial(feature.library, subject)))
            cells["library"] = cell(taken, floor(name))
        for interface, words, others in (
            ("command", feature.command, feature.with_command),
            ("pytest", feature.tests, ()),
        ):
            if interface in interfaces and words and (line := words(subject)):
                first, *rest = shlex.split(line)
                program = ["parity", first]
                if interface == "pytest":
                    program = ["pytest", "--pyargs", f"parity.suites.{first}"]
                taken = seconds(partial(run, "-m", *program, *rest))
                cells[interface] = cell(
                    taken, start(feature.start) + sum(map(floor, (name, *others)))
                )
        size = "large" if subject.is_large else "small"
        yield " | ".join([name, size, f"{floor(name):.3g} s", *cells.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--size", choices=["small", "large"], action="append")
    parser.add_argument("--through", choices=["library", "command", "pytest"], action="append")
    given = parser.parse_args()
    if unknown := set(given.features) - set(FEATURES):
        parser.error(f"no such feature: {', '.join(unknown)}")
    parity.use_device("cpu")
    print("| Feature | Input | Floor | Library | Command | pytest |\n|---|---|---|---|---|---|")
    for size in given.size or ("small", "large"):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            subject = Subject(size == "large")
            subject.write_files()
            interfaces = given.through or ("library", "command", "pytest")
            for row in rows(subject, given.features or FEATURES, interfaces):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
