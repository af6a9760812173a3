"""Score parity on the catalogue of seeded faults, and count its false alarms on correct ports.

    python benchmarks/scoreboard.py

It prints the table, then every miss, and exits with 1 if a goal is missed. No port has limits of
its own here. The faults in tests/catalogue are model-written and model-labelled.

- A fault is *detected* if the comparison fails on something that the correct port does not fail on.
- Its cause is *right* if a culprit is named, and each one has the true cause. ``unknown`` for a
  known mistake is a miss. Any other cause that is not the true one is a *wrong* cause.
- A fault *exceeds float16's noise* if, in float32, some layer's own error or some final output's
  error is over 5 times the correct port's error at the same place in float16, and over 5 times
  float16's rounding error of 2^-11. A NaN or a changed shape always does. This reads measurements,
  and no verdict. Faults in the two zoo ports that are not written for float16 are left out.
- The *training* faults leave the forward pass alone. Those of the backward pass are given to
  `compare_gradients`, and so are the correct ports; the others to the check that they are for.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import parity

NOISE_MULTIPLE, ROUNDING = 5, 2.0**-11
PARTS = ("faults", "float16", "alarms", "pretrained", "training")
DTYPES = ("float32", "float16")


@dataclass
class Row:
    title: str
    goal: float
    """The least share of cases that must go well."""
    counts_misses: bool = False
    total: int = 0
    misses: list[str] = field(default_factory=list)

    def add(self, well, miss):
        self.total += 1
        if not well:
            self.misses.append(miss)

    @property
    def met(self):
        return self.total - len(self.misses) >= self.goal * self.total

    def __str__(self):
        good = self.total - len(self.misses)
        if self.counts_misses:
            count, figure, goal = len(self.misses), str(len(self.misses)), "0"
        else:
            count, figure = good, f"{good / self.total:.1%}"
            goal = f"{self.goal:.0%}" + " or more" * (self.goal < 1)
        mark = "" if self.met else "MISSED"
        return _line(self.title, figure, f"{count} of {self.total}", goal, mark)


def _line(title, figure, count, goal, mark=""):
    return f"{title:<56}{figure:>9}{count:>13}   {goal:<13}{mark}".rstrip()


class Board:
    def __init__(self, verbose):
        self.verbose = verbose
        self.detected = Row("Detected, float32", 1)
        self.culprit = Row("The right culprit and no other", 0.95)
        self.cause = Row("The right cause", 0.9)
        self.wrong = Row("Wrong causes", 1, counts_misses=True)
        self.half = Row("Detected in float16, of those that exceed its noise", 0.95)
        self.half_only = Row("Faults of float16 alone, named as culprit or in a note", 0.9)
        self.alarms = Row("False alarms on correct ports", 1, counts_misses=True)
        self.pretrained = Row("False alarms on pretrained checkpoints", 1, counts_misses=True)
        self.trained = Row("Training faults: detected", 1)
        self.trained_culprit = Row("Training faults: the right culprit and no other", 0.95)
        self.trained_cause = Row("Training faults: the right cause", 0.9)
        self.trained_wrong = Row("Training faults: wrong causes", 1, counts_misses=True)
        self.gradient_alarms = Row("False alarms on gradients", 1, counts_misses=True)
        self.pretrained_gradients = Row(
            "False alarms on pretrained checkpoints' gradients", 1, counts_misses=True
        )
        self.rows = [row for row in vars(self).values() if isinstance(row, Row)]
        self.left_out = Counter()
        self.faulty = cache(lambda name, dtype: self.run(name, BY_NAME[name].compare, dtype))
        self.sound = cache(
            lambda subject, dtype: self.run(
                subject.name, lambda dtype: compare(subject, subject.build(), dtype), dtype
            )
        )

    def run(self, title, work, dtype):
        """The result, or the exception: one crash must not lose the other figures."""
        try:
            outcome = work(dtype)
        except Exception as error:
            outcome = error
        if self.verbose:
            print(f"\n== {title}, {dtype}\n{outcome}", flush=True)
        return outcome

    def detects(self, fault, dtype):
        result = self.faulty(fault.name, dtype)
        if isinstance(result, Exception) or result.passed:
            return False
        return bool(complaints(result) - complaints(self.sound(fault.subject, dtype)))

    def score_float32(self, fault):
        result = self.faulty(fault.name, "float32")
        miss = f"{fault.name}: {truth(fault)}; got {summary(result)}"
        self.detected.add(self.detects(fault, "float32"), miss)
        self.culprit.add(paths(result) == fault.culprits, miss)
        self.cause.add(bool(causes(result)) and causes(result) <= fault.causes, miss)
        self.wrong.add(causes(result) <= {*fault.causes, "unknown"}, miss)

    def score_float16(self, fault):
        if not fault.subject.suits_float16:
            self.left_out["in zoo ports that are wrong in float16 as they are"] += 1
            return
        sound = self.sound(fault.subject, "float16")
        if fault.dtype == "float32" and not exceeds(self.faulty(fault.name, "float32"), sound):
            self.left_out["under float16's noise"] += 1
            return
        result = self.faulty(fault.name, "float16")
        miss = f"{fault.name}: {truth(fault)}; got {summary(result)}"
        if fault.dtype == "float32":
            self.half.add(self.detects(fault, "float16"), miss)
        else:
            named = paths(result) == fault.culprits and causes(result) <= fault.causes
            notes = [note for note in getattr(result, "notes", ()) if note.startswith(fault.cause)]
            named |= any(all(path in note for path in fault.culprits) for note in notes)
            self.half_only.add(named, miss)
            self.wrong.add(causes(result) <= {*fault.causes, "unknown"}, miss)

    def score_correct(self, subject, seed):
        """Seed None is the pretrained checkpoint."""
        row = self.pretrained if seed is None else self.alarms
        title = subject.name if seed is None else f"{subject.name}, seed {seed}"
        build = cache(lambda: reseeded(subject, seed))
        for dtype in DTYPES:
            result = self.run(title, lambda dtype: compare(subject, build(), dtype), dtype)
            passed = not isinstance(result, Exception) and result.passed
            row.add(passed, f"{title}, {dtype}: {summary(result)}")

    def score_training(self, fault):
        with mindspore_side.fresh_state(), torch_side.one_thread(), torch_side.seeded(0):
            result = self.run(fault.name, lambda _: fault.compare(), "float32")
        miss = f"{fault.name}: {truth(fault)}; got {summary(result)}"
        self.trained.add(not isinstance(result, Exception) and not result.passed, miss)
        self.trained_culprit.add(paths(result) == fault.culprits, miss)
        self.trained_cause.add(bool(causes(result)) and causes(result) <= fault.causes, miss)
        self.trained_wrong.add(causes(result) <= {*fault.causes, "unknown"}, miss)

    def score_gradients(self, subject, seed):
        """Of a correct port. Seed None is the pretrained checkpoint."""
        row = self.pretrained_gradients if seed is None else self.gradient_alarms
        title = subject.name if seed is None else f"{subject.name}, seed {seed}"
        result = self.run(
            title, lambda _: compare_gradients(subject, reseeded(subject, seed)), "float32"
        )
        row.add(not isinstance(result, Exception) and result.passed, f"{title}: {summary(result)}")

    def __str__(self):
        lines = [_line("", "Measured", "Count", "Goal"), *(str(r) for r in self.rows if r.total)]
        lines += [f"Left out of the float16 row: {n}, {why}." for why, n in self.left_out.items()]
        for row in self.rows:
            if row.misses:
                lines += ["", f"{row.title}:", *(f"  {miss}" for miss in row.misses)]
        return "\n".join(lines)


def paths(result):
    return sorted(culprit.path for culprit in getattr(result, "culprits", ()))


def causes(result):
    return {culprit.cause for culprit in getattr(result, "culprits", ())}


def complaints(result):
    found = {(culprit.path, culprit.cause) for culprit in getattr(result, "culprits", ())}
    return found | {problem.kind for problem in getattr(result, "problems", ())}


def errors(result):
    """By place. None where the shapes differ."""
    found = {(layer.path, layer.call): layer.own for layer in result.layers}
    return found | {output.name: output.measurement for output in result.outputs}


def exceeds(faulty, sound):
    if isinstance(faulty, Exception) or isinstance(sound, Exception):
        return True  # a crash excuses nothing
    if any(problem.kind == "structure" for problem in faulty.problems):
        return True
    noise = {place: own.error for place, own in errors(sound).items() if own}
    return any(
        own is None
        or own.non_finite
        or own.error > NOISE_MULTIPLE * max(noise.get(place, 0), ROUNDING)
        for place, own in errors(faulty).items()
    )


def truth(fault):
    return f"{fault.cause} in {', '.join(map(repr, fault.culprits))}"


def summary(result):
    if isinstance(result, Exception):
        return f"{type(result).__name__}: {str(result).partition(chr(10))[0][:150]}"
    found = [f"{culprit.cause} in {culprit.path!r}" for culprit in result.culprits]
    found += [f"a problem ({problem.kind})" for problem in getattr(result, "problems", ())]
    return ", ".join(found[:4]) + f" and {len(found) - 4} more" * (len(found) > 4) or "a pass"


def plan(board, options):
    """The steps to run, each as a title, a function and its arguments."""

    def chosen(*names):
        return not options.only or any(part in name for part in options.only for name in names)

    parts, steps = options.part or PARTS, []
    for fault in (fault for fault in FAULTS if chosen(fault.name, fault.cause)):
        part = "pretrained" if fault.subject.pretrained else "faults"
        if part in parts and fault.dtype == "float32":
            steps.append((fault.name, board.score_float32, fault))
        if "float16" in parts and not fault.subject.pretrained:
            steps.append((f"{fault.name}, float16", board.score_float16, fault))
    for subject in (subject for subject in BUNDLED if chosen(subject.name)):
        for seed in range(options.seeds * ("alarms" in parts)):
            steps.append((f"{subject.name}, seed {seed}", board.score_correct, subject, seed))
        if "pretrained" in parts and subject.declared.pretrained:
            real = Bundled(subject.declared, pretrained=True)
            steps.append((real.name, board.score_correct, real, None))
    if "training" not in parts:
        return steps
    for fault in (fault for fault in TRAINING_FAULTS if chosen(fault.name, fault.cause)):
        steps.append((fault.name, board.score_training, fault))
    for subject in (subject for subject in BUNDLED if chosen(subject.name)):
        for seed in range(options.seeds):
            title = f"{subject.name}, gradients, seed {seed}"
            steps.append((title, board.score_gradients, subject, seed))
        if "pretrained" in parts and subject.declared.pretrained:
            real = Bundled(subject.declared, pretrained=True)
            steps.append((f"{real.name}, gradients", board.score_gradients, real, None))
    return steps


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", action="append", metavar="NAME", help="part of a fault's name, cause or port")
    add("--part", action="append", choices=PARTS, help="by default, all five")
    add("--seeds", type=int, default=20, metavar="N", help="for each correct port (default: 20)")
    add("--verbose", action="store_true", help="print each result")
    options = parser.parse_args()
    board = Board(options.verbose)
    if not (steps := plan(board, options)):
        parser.error("these options select nothing")
    live = sys.stderr.isatty() and not options.verbose
    for number, (title, score, *arguments) in enumerate(steps, 1):
        if live:
            print(f"\r\033[K{number}/{len(steps)} {title}", end="", file=sys.stderr, flush=True)
        elif number % 25 == 1:
            print(f"{number}/{len(steps)} {title}", file=sys.stderr, flush=True)
        try:
            score(*arguments)
        except KeyboardInterrupt:
            print(f"\nInterrupted at {number} of {len(steps)}. So far:\n{board}")
            return 130
    if live:
        print("\r\033[K", end="", file=sys.stderr)
    print(board)
    return int(not all(row.met for row in board.rows))


if __name__ == "__main__":
    parity.use_device("cpu")  # before the catalogue imports any port
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from parity.frameworks import mindspore_side, torch_side
    from tests.catalogue import FAULTS, backward, training
    from tests.catalogue.backward import compare_gradients
    from tests.catalogue.reseeding import reseeded
    from tests.catalogue.subjects import BUNDLED, Bundled, compare

    BY_NAME = {fault.name: fault for fault in FAULTS}
    TRAINING_FAULTS = [*backward.FAULTS, *training.FAULTS]
    sys.exit(main())
