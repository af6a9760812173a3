"""How close right ports stay in training, and what the checks cost in CPU time.

python benchmarks/training.py [--pretrained] [--steps N] [--task] [PORT ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

from parity.harness.cases import Case, Settings
from parity.harness.registry import find_ports
from parity.training.declared import checks_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", nargs="*")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--amp", action="append", default=[])
    parser.add_argument("--task", action="store_true", help="time the translation task instead")
    given = parser.parse_args()
    settings = Settings.parse("cpu", "cpu", ())
    settings.use_devices()
    if given.task:
        from parity_models.translation.__main__ import main as translate

        with tempfile.TemporaryDirectory() as folder:
            wall, cpu = time.perf_counter(), time.process_time()
            translate(["--reports", folder])
            print(f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU")
        return
    for port in find_ports(given.ports, (), Path.cwd()):
        case, started = Case(port, given.pretrained), time.process_time()
        for result in checks_of(case, settings, steps=given.steps, levels=given.amp):
            print(result.describe().splitlines()[0] if result.passed else result)
            print(
                *("  " + "  ".join(row) for row in result.tables[0].rows if result.tables), sep="\n"
            )
        print(f"  {time.process_time() - started:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
