"""Run a night's stages, judge them against the baselines, and write one report."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from parity.errors import UsageError
from parity.files import write_text
from parity.frameworks.devices import Device
from parity.nightly import commands, history, reporting, snapshots, storage
from parity.nightly.baselines import Baselines, matches, place_of, read_baselines
from parity.nightly.junit import junit
from parity.nightly.launching import INTERRUPTED, Outcome, launch, run_stage, tail
from parity.nightly.ledger import Ledger
from parity.nightly.records import Night, Observed, Snapshot, Survey
from parity.nightly.regressions import judge, slower
from parity.nightly.stages import Plan, Stage
from parity.report.markdown import summary
from parity.report.run import Run
from parity.report.saving import save_reports

SUMMARY_FILE = "summary.md"

Progress = Callable[[str, str], None]


@dataclass(frozen=True)
class Ending:
    run: Run
    outcomes: list[Outcome]
    lines: list[str]


def run_night(plan: Plan, progress: Progress) -> Ending:
    """Whatever is wrong with the plan is raised before the last night's files are touched."""
    if not plan.chosen():
        raise UsageError("Every selected stage is skipped. Leave one in.")
    commands.check_hosts(plan)
    device = Device.listed(plan.device)[0].kind
    baselines = read_baselines(plan.baselines)
    progress("parity", "looking at the ports and the device")
    try:
        survey = _survey(plan)
        (plan.folder / storage.NIGHT_FILE).unlink(missing_ok=True)
        shutil.rmtree(plan.folder / "stages", ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {plan.folder}: {error.strerror}. Choose another place."
        ) from None
    runner = _Runner(plan, survey, device, baselines, progress)
    for stage in plan.chosen(survey.ports_are_configured):
        runner.take(stage)
    night = Night(Run().created, device, survey.platform, survey.ports, runner.observed)
    return conclude(plan, night, runner.outcomes, baselines)


def conclude(plan: Plan, night: Night, outcomes: list[Outcome], baselines: Baselines) -> Ending:
    verdicts = [judge(match) for match in matches(night, baselines)]
    if all(each.status == "skipped" for each in outcomes) and not verdicts:
        reasons = " ".join(f"{each.name}: {each.remark}" for each in outcomes)
        raise UsageError(f"Nothing ran. {reasons} Select other stages or tests.")
    storage.save(plan.folder / storage.NIGHT_FILE, night, "the night's figures")
    stages = reporting.stages_section(outcomes)
    judged = reporting.baselines_section(verdicts, _accept_command(plan))
    run = reporting.merged(outcomes, night.device)
    run = replace(run, sections=[judged, stages, *run.sections], created=night.created)
    digest = history.digest_of(night, verdicts, run.passed)
    run.sections.insert(2, history.extend(plan.folder / history.HISTORY_FILE, digest))
    paths = [plan.reports / commands.JUNIT_FILE, plan.reports / SUMMARY_FILE]
    write_text(paths[0], junit(outcomes, verdicts), "the JUnit file")
    write_text(paths[1], summary(run), "the summary")
    written = ", ".join(map(str, [*save_reports(plan.reports, run), *paths]))
    return Ending(run, outcomes, [stages.headline, *reporting.lines(judged), f"Written: {written}"])


def _accept_command(plan: Plan) -> str:
    given = {"reports": plan.reports, "baselines": plan.baselines}
    moved = [f"--{name}={path}" for name, path in given.items() if path != getattr(Plan, name)]
    return shlex.join(["parity", "accept", *moved])


def _survey(plan: Plan) -> Survey:
    folder = plan.folder / "survey"
    path = folder / "survey.json"
    code, remark = launch(commands.survey_command(plan, path), folder, plan.minutes)
    if code or remark:
        raise UsageError(f"{tail(folder).removeprefix('ERROR: ')}\n{remark}".strip())
    return storage.load(path, Survey, "the survey", "Run again.")


class _Runner:
    def __init__(
        self, plan: Plan, survey: Survey, device: str, baselines: Baselines, progress: Progress
    ) -> None:
        self._plan, self._survey, self._device = plan, survey, device
        self._baselines, self._progress = baselines, progress
        self.outcomes: list[Outcome] = []
        self.observed: list[Observed] = []

    def take(self, stage: Stage) -> None:
        plan, survey = self._plan, self._survey
        selection = sorted(plan.ports)
        if any(outcome.remark.startswith(INTERRUPTED) for outcome in self.outcomes):
            self.outcomes.append(Outcome(stage, "skipped", "The run was interrupted."))
        elif stage.kind == "timing":
            self._time(stage)
        elif reason := _idle(stage, survey):
            self._progress(stage.name, f"skipped. {reason}")
            self.outcomes.append(Outcome(stage, "skipped", reason))
            self.observed.append(Observed(stage.name, selection, not (plan.suites or plan.keyword)))
        else:
            self.outcomes.append(outcome := self._run(stage, stage.name))
            if stage.kind == "suites":
                blank = self._blank(stage, selection, spread=bool(plan.hosts))
                found = snapshots.of_suites(blank, outcome.ledger, outcome.run.results)
                complete = _is_complete(outcome) and not plan.suites
                self.observed.append(Observed(stage.name, selection, complete, found))

    def _time(self, stage: Stage) -> None:
        """Each pass is a new process. Kernels that seem slower get up to twice as many again."""
        plan = self._plan
        blank = self._blank(stage, plan.timed_cases() + sorted(plan.attention_kernels))
        passes: list[Outcome] = []
        suspects: set[str] = set()
        while True:
            name = stage.name + f"-pass-{len(passes) + 1}" * bool(passes)
            passes.append(self._run(stage, name, suspects))
            ledgers: Sequence[Ledger] = [outcome.ledger for outcome in passes]
            found = snapshots.of_timings(blank, ledgers)
            if passes[-1].status in ("crashed", "skipped") or len(passes) == 3 * plan.passes:
                break
            if len(passes) % plan.passes == 0:
                suspects = {k for each in found for k in self._slower_kernels(each.snapshot)}
                if not suspects:
                    break
        first, *later = passes
        self.outcomes += [first, *(o for o in later if not o.passed and o.status != first.status)]
        complete = first.passed and _is_complete(first)
        self.observed.append(Observed(stage.name, blank.selection, complete, found))

    def _slower_kernels(self, snapshot: Snapshot) -> list[str]:
        baseline = self._baselines.get(place_of(snapshot))
        return [name.split()[0] for name in slower(baseline, snapshot)] if baseline else []

    def _run(self, stage: Stage, name: str, kernels: Collection[str] = ()) -> Outcome:
        folder = Path(self._plan.folder, "stages", name)
        command = commands.stage_command(self._plan, self._survey, stage, folder, kernels)
        self._progress(name, f"timing {', '.join(sorted(kernels))} again" if kernels else "running")
        outcome = run_stage(stage, command, folder, self._plan.minutes)
        self._progress(name, f"{outcome.status}. {reporting.state(outcome)}".strip())
        return outcome

    def _blank(self, stage: Stage, selection: list[str], spread: bool = False) -> Snapshot:
        on = replace(self._survey.platform, hardware="") if spread else self._survey.platform
        dtype, mode = stage.dtype or "float32", stage.mode or "pynative"
        return Snapshot("", "", self._device, dtype, mode, stage.name, selection, on)


def _is_complete(outcome: Outcome) -> bool:
    return outcome.status != "crashed" and outcome.ledger.complete


def _idle(stage: Stage, survey: Survey) -> str:
    """Why the stage has nothing to do, if that is known."""
    if stage.dtype and stage.dtype not in survey.dtypes:
        return f"MindSpore has no {stage.dtype} matmul on this device."
    if stage.pretrained and not survey.pretrained_cases:
        return "No selected port has a checkpoint."
    return ""
