"""``python -m parity_models.translation``: the whole task, in both frameworks side by side."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.errors import ParityError
from parity.frameworks import torch_side
from parity.harness.cases import Settings
from parity.options import OPTIONS
from parity.report.run import Run
from parity.report.saving import publish
from parity.training.declaration import check_count, check_limit
from parity_fixtures import FOLDER

from .task import Task

_COUNTS = {
    "pairs": (2000, "the most sentence pairs to use"),
    "steps": (150, "how long to train"),
    "batch_size": (48, "sentence pairs in a batch"),
    "pieces": (300, "the size of each SentencePiece vocabulary"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    counts, run = {name: getattr(arguments, name) for name in _COUNTS}, Run()
    try:
        for name, count in counts.items():
            check_count(count, f"--{name.replace('_', '-')}")
        check_limit(arguments.rate, "--rate")
        settings = Settings.parse(arguments.device, arguments.reference_device, ())
        settings.use_devices()
        task = Task(
            corpus=arguments.corpus,
            output=Path(arguments.reports or "reports", "translation"),
            rate=arguments.rate,
            reference_device=torch_side.find_device(settings.reference_device),
            progress=partial(stopwatch(), "translation"),
            **counts,
        )
        with torch_side.one_thread():
            for result in task.run():
                print(result.describe(every_table=result.check != "data"), flush=True)
                run.sections.append(result.section)
        print(publish(arguments.reports, run))
    except ParityError as error:
        print(f"parity: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    return AGREES if run.passed else DIVERGES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m parity_models.translation",
        description="Train the translation Transformer from English to Chinese in torch and in "
        "MindSpore, and compare their batches, loss curves and translations.",
        epilog="Exit code: 0 if all agree, 1 if not, 2 if it could not run.",
    )
    add = parser.add_argument
    bundled = FOLDER / "english-chinese.tsv"
    add("corpus", nargs="?", type=Path, default=bundled, help="English, a tab, and Chinese")
    for name, (default, words) in _COUNTS.items():
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=int, default=default, metavar="N", help=f"{words} (default: {default})")
    add("--rate", type=float, default=8e-3, help="the first learning rate (default: 0.008)")
    for name in ("device", "reference-device", "reports"):
        add(f"--{name}", **OPTIONS[name])
    return parser


if __name__ == "__main__":
    sys.exit(main())
