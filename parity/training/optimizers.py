"""`compare_optimizers`: give both sides the same gradients, and compare what they do with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.capture.inputs import Inputs
from parity.errors import UsageError
from parity.frameworks.trainer import Updater
from parity.migration.mapping import Rules
from parity.report.sections import Block, Table
from parity.training import clipping, schedules, updates
from parity.training.declaration import check_count, two
from parity.training.outcome import TrainingCulprit, TrainingResult
from parity.training.pair import Pair
from parity.training.samples import (
    ELEMENTS,
    PROBE_STEPS,
    Link,
    Samples,
    Trial,
    links_of,
    made_up,
    strays,
)
from parity.training.statistics import running, statistics_culprits
from parity.wording import some


def compare_optimizers(
    reference: Any,
    port: Any,
    inputs: Inputs,
    optimizers: tuple[Any, Any] | None = None,
    *,
    steps: int | None = None,
    rules: Rules | None = None,
    accept: Collection[str] = (),
    name: str | None = None,
) -> TrainingResult:
    """Compare two optimizers with their schedules and clipping, and the running statistics.

    Args:
        inputs: As for `compare`.
        optimizers: The reference's and the port's. Each is an optimizer, a `Recipe`, or a function
            from the model to either. By default AdamW.
        steps: How far to follow the schedules. By default as far as they say that they go.
        rules: The weight mapping, as `load_weights` returns it. By default it is found.
        accept: Causes that are reported and do not fail.
    """
    check_count(steps, "steps")
    pair = Pair(reference, port, rules)
    (batch,) = pair.hold(inputs, 1)
    with pair.session():
        check = OptimizerCheck(pair, optimizers)
        if running(pair):
            pair.settle_mode(batch)
        found = check.run(name or type(port).__name__, steps)
    return replace(found, notes=[*found.notes, *pair.notes]).accepting(accept)


class OptimizerCheck:
    """It runs inside a session, and leaves the pair reset."""

    def __init__(self, pair: Pair, optimizers: Any, steps: int = 0) -> None:
        """``steps``: how many updates are to follow the check."""
        given = (None, None) if optimizers is None else two(optimizers, "optimizers")
        self._pair = pair
        self._probes = PROBE_STEPS if optimizers else 2  # parity's own have no settings to differ
        self.updaters: list[Any] = [
            s.updater(g, steps) for s, g in zip(pair.sides, given, strict=True)
        ]
        self._theirs, self._ours = self.updaters
        self._has_stepped = self._theirs.has_stepped
        self._notes: list[str] = []
        self._matching: str | None = None

    def run(self, name: str, steps: int | None, least: int = 1) -> TrainingResult:
        """The schedules are followed for ``steps``, or else for at least ``least``."""
        pair = self._pair
        links, culprits = self._shared_links()
        if not links:
            raise UsageError("The two optimizers hold no weight in common. Check their parameters.")
        rates = self._rates(steps, least, culprits)
        self._samples = Samples(links, min(self._probes, len(rates[0])))
        groups = [
            self._samples.groups(*side) for side in zip(pair.sides, self.updaters, strict=True)
        ]
        self._groups = [np.array(indices)[self._samples.owners] for indices in groups]
        off, chart = self._schedules(rates, groups)
        trials = [self._samples.run(*side) for side in zip(pair.sides, self.updaters, strict=True)]
        culprits += [*off, *self._updates(trials, bool(off))]
        pair.reset()
        if self._matching and not any(self._matching in culprit.fix for culprit in culprits):
            self._notes.append(f"{self._matching} updates as the reference's optimizer does.")
        if running(pair) and pair.first:
            culprits += statistics_culprits(pair, pair.first)
        summary = f"the updates of {len(links)} weights and {len(rates[0])} steps of the schedule"
        blocks = [self._table(groups, rates, trials), *chart]
        return TrainingResult(
            "optimizer", name, summary, culprits, blocks, self._notes, None, self._matching
        )

    def _shared_links(self) -> tuple[list[Link], list[TrainingCulprit]]:
        held = [set(map(id, updater.parameters)) for updater in self.updaters]
        kinds: dict[tuple[bool, ...], list[Link]] = {}
        for link in links_of(self._pair):
            tensors = (s.adapter.entries[link.entries[s.adapter.side]] for s in self._pair.sides)
            key = tuple(id(tensor) in ids for tensor, ids in zip(tensors, held, strict=True))
            kinds.setdefault(key, []).append(link)
        news = {
            (True, False): (
                "The port's optimizer lacks {}, which the reference trains.",
                "Put each in one of its groups, and leave its requires_grad on.",
            ),
            (False, True): (
                "The port's optimizer holds {}, which the reference does not train.",
                "Set requires_grad to False on each, and give the optimizer trainable_params().",
            ),
        }
        culprits = [
            TrainingCulprit(
                "optimizer", "trained-parameters", evidence.format(_names(kinds[key])), fix, 1
            )
            for key, (evidence, fix) in news.items()
            if key in kinds
        ]
        return kinds.get((True, True), []), culprits

    def _rates(self, steps: int | None, least: int, culprits: list[TrainingCulprit]) -> list[Any]:
        horizon, is_cut = (steps, False) if steps else schedules.horizon(*self.updaters)
        horizon = max(horizon, least)
        if (length := self._ours.length) and length < horizon:
            evidence = f"The port's list of rates ends after {length} steps of {horizon}."
            fix = "Give it a rate for every step."
            culprits.append(TrainingCulprit("schedule", "schedule", evidence, fix, length + 1))
            horizon = length
        due = schedules.follow(self._pair.theirs, self._theirs, horizon)
        due = due if steps else due[: max(schedules.until_spent(due), least)]
        found = schedules.follow(self._pair.ours, self._ours, len(due))
        if is_cut and len(due) == horizon:
            self._notes.append(
                f"The schedules go on after step {horizon}. Give steps= to follow them."
            )
        self._pair.reset()
        return [due, found]

    def _schedules(
        self, rates: list[Any], groups: list[list[int]]
    ) -> tuple[list[TrainingCulprit], list[Block]]:
        alike: dict[bytes, tuple[Any, Any, list[Link]]] = {}
        for link, theirs, ours in zip(self._samples.links, *groups, strict=True):
            due, found = rates[0][:, theirs], rates[1][:, ours]
            alike.setdefault(due.tobytes() + found.tobytes(), (due, found, []))[2].append(link)
        wrong = [each for each in alike.values() if schedules.schedule_culprit(*each[:2])]
        due, found, links = (wrong or list(alike.values()))[0]
        where = f" for {_names(links)}" if len(wrong) < len(alike) else ""
        culprit = schedules.schedule_culprit(due, found, where)
        varies = np.ptp(due) > 0 or np.ptp(found) > 0
        chart: list[Block] = [schedules.rate_chart(due, found, culprit)]
        return [culprit] if culprit else [], chart if varies else []

    def _updates(self, trials: list[Trial], is_schedule_off: bool) -> Iterator[TrainingCulprit]:
        samples, (due, found) = self._samples, trials
        apart = samples.apart(due.weights, found.weights)
        if apart and (found.weights == samples.start).all() and found.rates.any():
            yield self._idle()
            return
        is_explained = is_schedule_off
        if not clipping.alike(due.received, found.received):
            if not apart:  # the optimizer makes up for it
                return
            yield clipping.clipping_culprit(*self._clippings(trials))
            is_explained = True
        settings = [
            updates.settings_by_element(*each)
            for each in zip(self.updaters, self._groups, strict=True)
        ]
        theirs = updates.reference_rule(self._theirs, settings[0], samples, due)
        ours = theirs and updates.port_rule(self._ours, settings[1], samples, found, theirs)
        if theirs and ours:
            advice = updates.Advice(self._ours, settings[1], "")
            if any(updates.differences(theirs, ours, samples, advice)):
                advice = replace(advice, use=self._use())
                yield from updates.differences(theirs, ours, samples, advice)
                return
        elif theirs:  # whatever else is wrong, the port does not follow the reference's rule
            is_explained = False
        if apart and not is_explained:
            evidence = (
                f"Given the same gradients, {self._ours.name} moves {_names(apart)} otherwise "
                f"than {self._theirs.name}."
            )
            if self._has_stepped:
                evidence += " They have stepped before, so their states may differ: try new ones."
            yield TrainingCulprit("optimizer", "unknown", evidence, self._use(), 1)

    def _clippings(self, trials: list[Trial]) -> list[clipping.Clipping | None]:
        sides = zip(trials, ("reference", "port"), strict=True)
        return [clipping.clipping_of(self._samples, trial.received, side) for trial, side in sides]

    def _idle(self) -> TrainingCulprit:
        from parity.frameworks.trainer_mindspore import adds_in_place

        ours, samples = self._ours, self._samples
        evidence = f"{ours.name} raises no error and changes no weight."
        fix = self._use()
        if ours.is_flag_on:
            ours.is_flag_on = False
            if (samples.run(self._pair.ours, ours).weights != samples.start).any():
                evidence += (
                    " An exception inside grad has left MindSpore's gradient flag on; with the "
                    "flag off, it updates them."
                )
                fix = (
                    "Start a new process, or call "
                    "mindspore.common.api._pynative_executor.clear_res() after such an exception."
                )
            ours.is_flag_on = True
        elif ours.name.startswith("mint.") and not adds_in_place():
            evidence += " It relies on add_, which does not work in place on this device."
        return TrainingCulprit("optimizer", "no-update", evidence, fix, 1)

    def _use(self) -> str:
        """Try MindSpore's optimizers against a new one like the reference's."""
        from parity.frameworks.trainer_mindspore import candidates

        theirs = self._theirs
        start, gradients = made_up([ELEMENTS], PROBE_STEPS)
        kind, arguments = type(theirs.optimizer).__name__, theirs.arguments()
        if not theirs.name.startswith("torch."):
            return ""
        due = theirs.tried_on(start, gradients)
        kinds = [kind, *["AdamW"] * (kind == "Adam")]
        for spelt, path in candidates(kinds, arguments, start, gradients):
            if not strays(start, due, path).any():
                self._matching = spelt
                groups = " Give it the reference's groups." * (len(theirs.groups) > 1)
                return f"Use {spelt}, which updates as {theirs.name} does.{groups}"
        advice = (
            f"None of MindSpore's optimizers updates as this {theirs.name} does on this device."
        )
        if kind == "Adam":
            advice += (
                " Use experimental.optim.AdamW with weight_decay=0, and add the decay to the "
                "gradients."
            )
        return advice

    def _table(self, groups: list[list[int]], rates: list[Any], trials: list[Trial]) -> Table:
        columns = [
            _settings(updater, indices, first[0])
            for updater, indices, first in zip(self.updaters, groups, rates, strict=True)
        ]
        rows = [["optimizer", self._theirs.name, self._ours.name]]
        flagged = []
        for setting in {**columns[0], **columns[1]}:
            due, found = (column.get(setting) for column in columns)
            if any(values is not None and values.any() for values in (due, found)):
                if due is not None and found is not None and not np.allclose(due, found, 1e-5, 0):
                    flagged.append(len(rows))
                rows.append([setting, *(_spelt(setting, values) for values in (due, found))])
        ways = [
            str(way or "changes its gradients in a way of its own")
            for way in self._clippings(trials)
        ]
        flagged += [len(rows)] * (ways[0] != ways[1])
        return Table("Settings", ["", "reference", "port"], [*rows, ["gradients", *ways]], flagged)


def _settings(updater: Updater, groups: list[int], rates: Any) -> dict[str, Any]:
    settings = updates.settings_by_element(updater, np.array(groups))
    if np.all(settings.get("loss_scale") == 1):
        del settings["loss_scale"]
    return {"first learning rate": rates[groups], **settings}


def _spelt(setting: str, values: Any) -> str:
    if values is None:
        return "-"
    numbers, counts = np.unique(values.astype(np.float32), return_counts=True)
    if len(numbers) == 1:
        return updates.spelt(setting, numbers[0])
    parts = [
        f"{updates.spelt(setting, n)} on {count}" for n, count in zip(numbers, counts, strict=True)
    ]
    return ", ".join(parts[:4]) + " weights" + ", ..." * (len(parts) > 4)


def _names(links: list[Link]) -> str:
    return some(dict.fromkeys(link.name for link in links))
