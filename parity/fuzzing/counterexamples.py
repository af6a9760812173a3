"""From a failing case to what the user is told of it."""

from __future__ import annotations

from dataclasses import replace

from parity.fuzzing.explaining import Explanation, explain
from parity.fuzzing.invariants import INVARIANTS
from parity.fuzzing.records import Counterexample, replay_command
from parity.fuzzing.shrinking import Experiments, shrink
from parity.fuzzing.space import BATCH, LENGTH, TARGET_LENGTH, Values, distinct
from parity.fuzzing.trials import Outcome, Trials


def as_found(
    trials: Trials, values: Values, outcome: Outcome, spec: str, origin: str = ""
) -> Counterexample:
    declared = trials.subject.space.declared
    own = {name: value for name, value in values.items() if value != declared[name]}
    return Counterexample(
        own,
        replay_command(spec, own),
        outcome.result,
        outcome.reason,
        broken=outcome.broken,
        origin=origin,
    )


def investigate(
    trials: Trials, values: Values, outcome: Outcome, spec: str, seed: int
) -> tuple[Counterexample, Explanation]:
    experiments = Experiments(trials, values, outcome)
    smallest, verdict = values, outcome
    for case in shrink(experiments, values)[:0:-1]:  # a step may have rested on the screen alone
        if (judged := trials.judge(case, INVARIANTS)).failed:
            smallest, verdict = case, judged
            break
    explanation = explain(experiments, smallest, seed)
    conditions = explanation.conditions
    fields = tuple(dict.fromkeys(name for condition in conditions for name in condition.fields))
    found = replace(
        as_found(trials, smallest, verdict, spec),
        conditions=tuple(condition.words for condition in conditions),
        fields=fields,
        is_enough=explanation.is_enough,
        ignored=tuple(explanation.ignored),
    )
    # Among equal and tiny sizes, layers are harder to pair and mistakes to tell apart.
    space = trials.subject.space
    taken = {name: smallest[name] for name in fields}
    kinds = {n: v for n, v in taken.items() if n not in (BATCH, LENGTH, TARGET_LENGTH)}
    clearer = [outcome, verdict]
    for changes in distinct([kinds, taken]):
        roomy = space.changed(space.declared, changes)
        if changes and experiments.fails(roomy):
            clearer.insert(0, outcome if roomy == values else trials.examine(roomy))
            break
    best = min((each for each in clearer if each.failed), key=_doubt)
    if _told(best) != _told(verdict) and _doubt(best) <= _doubt(verdict):
        found = replace(found, result=best.result, is_diagnosed_apart=True)
    return found, explanation


def _doubt(outcome: Outcome) -> tuple[int, int]:
    """How far it is from one fault with a known cause."""
    findings = outcome.result.findings if outcome.result is not None else []
    if not findings:
        return 1000, 0
    return len(findings) - 1, sum(finding.cause == "unknown" for finding in findings)


def _told(outcome: Outcome) -> list[tuple[str, str]]:
    findings = outcome.result.findings if outcome.result is not None else []
    return [(finding.cause, finding.evidence) for finding in findings]
