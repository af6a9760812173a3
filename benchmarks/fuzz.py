"""Fuzzing: the faults that it finds, its false alarms and its cost.

python benchmarks/fuzz.py faults [--seeds 5]
python benchmarks/fuzz.py alarms [--cases 1000] [--minutes 30] [PORT ...]
python benchmarks/fuzz.py cost [PORT ...]
"""

import argparse
import copy
import gc
import sys
import time
from collections import Counter
from itertools import count, islice
from pathlib import Path

import mindspore as ms
import torch

import parity
from parity.fuzzing.drawing import drawn
from parity.fuzzing.invariants import INVARIANTS
from parity.fuzzing.subject import Subject
from parity.fuzzing.trials import Trials
from parity.harness.cases import Case, Settings
from parity.harness.registry import find_ports

sys.path.insert(0, str(Path(__file__).parents[1]))

ON_CPU = Settings.parse("cpu", "cpu", ())
ROUND = 100


def faults(arguments):
    from tests.fuzz_faults import FAULTS

    found = Counter()
    for name, fault in FAULTS.items():
        if arguments.ports and name not in arguments.ports:
            continue
        with fault.seeded() as port:
            is_hidden = Case(port).compare(ON_CPU).passed
            for seed in range(arguments.seeds):
                started = time.process_time()
                result = parity.fuzz(port, seed=seed)
                found[name] += bool(result.counterexamples)
                spent = time.process_time() - started
                print(f"{name}: hidden from the smoke config: {is_hidden}, {spent:.1f}s of CPU")
                print(result, flush=True)
    print(f"found in {found.total()} of {len(found) * arguments.seeds} runs")


def alarms(arguments):
    """The ports take turns, so that a run that is cut short has treated them alike.

    Only drawn cases count, and not those that every run begins with.
    """
    ports, end = ports_of(arguments), time.monotonic() + 60 * arguments.minutes
    tallies = {port.name: Counter() for port in ports}
    for seed in count(arguments.seed):
        due = [port for port in ports if tallies[port.name]["cases"] < arguments.cases]
        for port in due:
            if time.monotonic() > end:
                break
            tally = tallies[port.name]
            cases = min(ROUND, arguments.cases - tally["cases"])
            result = parity.fuzz(port, cases=cases, seed=seed)
            tally.update(cases=cases * result.passed, discarded=result.discarded)
            tally.update(alarms=not result.passed)
            print(result, flush=True)
        if not due or time.monotonic() > end:
            break
    for name, tally in tallies.items():
        print(f"{name:16}", *(f"{count:5} {what}" for what, count in tally.items()))


def cost(arguments):
    """In CPU time. Each way goes first in every other case, so that both meet new shapes."""
    print(f"{'port':16} {'bare':>7} {'fuzz':>7} ratio")
    for port in ports_of(arguments):
        trials = Trials(Subject(port), ON_CPU)
        subject, spent = trials.subject, Counter()
        trials.judge(subject.space.declared)
        gc.freeze()
        cases, turns = drawn(subject.space, 0), [t for n in INVARIANTS for t in ((n,), ())]
        for number in range(arguments.cases):
            drawing = time.process_time()
            (values,) = islice(cases, 1)
            drawing = time.process_time() - drawing
            try:
                config = subject.config(values)
                feed, _ = subject.feed(config, subject.reference(config, 0), values)
            except Exception:  # the reference rejects it
                continue
            ways = ["bare", "fuzz"]
            for way in ways if number // len(turns) % 2 else ways[::-1]:
                started = time.process_time()
                if way == "bare":
                    bare(port, config, feed.arrays())
                else:
                    trials.judge(values, turns[number % len(turns)])
                spent[way] += time.process_time() - started
            spent.update(fuzz=drawing, cases=1)
        each = [f"{1000 * spent[way] / spent['cases']:4.0f} ms" for way in ("bare", "fuzz")]
        print(f"{port.name:16}", *each, f"{spent['fuzz'] / spent['bare']:5.2f}", flush=True)


def bare(port, config, arrays):
    """Build each model and run it once. No weights are copied."""
    with torch.no_grad():
        reference = port.reference(copy.deepcopy(config)).eval()
        reference(**{name: torch.tensor(array) for name, array in arrays.items()})
    result = port.port(config)(**{name: ms.Tensor(array) for name, array in arrays.items()})
    (result[-1] if isinstance(result, tuple) else result).asnumpy()


def ports_of(arguments):
    return find_ports(arguments.ports, (), Path.cwd())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["faults", "alarms", "cost"])
    parser.add_argument("ports", nargs="*")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    given = parser.parse_intermixed_args()
    given.cases = given.cases or (1000 if given.figure == "alarms" else 24)
    parity.use_device("cpu")
    torch.set_num_threads(1)
    {"faults": faults, "alarms": alarms, "cost": cost}[given.figure](given)
