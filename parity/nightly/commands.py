"""The command line of each stage, and how it is spread over cards and hosts."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from parity.attention import memory
from parity.errors import UsageError
from parity.frameworks.devices import WORKER, Device
from parity.nightly.records import Survey
from parity.nightly.stages import Plan, Stage

JUNIT_FILE, LEDGER_FILE = "junit.xml", "tests.jsonl"

_MOST_WORKERS = 16
_RESTARTS = 8
"""For each worker."""


def survey_command(plan: Plan, path: Path) -> list[str]:
    return [
        *_suites(plan, "survey"),
        *(f"--parity-attention-select={terms}" for terms in plan.attention_terms),
        *(f"--parity-attention-kernel={place}" for place in plan.attention_kernels),
        f"--nightly-survey={path}",
    ]


def stage_command(
    plan: Plan, survey: Survey, stage: Stage, folder: Path, kernels: Collection[str] = ()
) -> list[str]:
    """``kernels`` are timed in place of the plan's."""
    outputs = [
        "-pno:parity-keeper",  # it would outlive a stage that is stopped
        f"--parity-reports={folder}",
        f"--junitxml={folder / JUNIT_FILE}",
        f"--override-ini=cache_dir={folder.absolute() / 'cache'}",
        f"--benchmark-storage={folder / 'benchmarks'}",
    ]
    if stage.kind == "extra":
        program, *arguments = stage.command
        if program == "pytest":
            return [sys.executable, "-m", "pytest", *arguments, *outputs]
        return [sys.executable if program == "python" else program, *arguments]
    command = [*_suites(plan, "plugin"), *outputs, f"--nightly-ledger={folder / LEDGER_FILE}"]
    command += ["-m", "", "--maxfail=0", "-rfE"]  # whatever the project's own options say
    command += [f"-k={plan.keyword}"] * bool(plan.keyword)
    command += [f"--parity-attention-kernel={place}" for place in plan.attention_kernels]
    if stage.kind == "timing":
        return command + _timing(plan, kernels)
    cases = ["pretrained" if stage.pretrained else "small"]
    if stage.kind == "long":
        command += [f"--nightly-suite={stage.name}", *stage.command]
    else:
        command += [f"--nightly-suite={suite}" for suite in plan.suite_names()]
        cases += ["device"] * (not stage.pretrained and not stage.mode)
    command += [f"--nightly-cases={kind}" for kind in cases]
    command += ["--parity-pretrained"] * (stage.pretrained and survey.declares_checkpoints)
    command += [f"--parity-dtype={stage.dtype}"] * bool(stage.dtype)
    command += [f"--parity-mode={stage.mode}"] * bool(stage.mode)
    return command + _spread(plan, workers(plan, survey, stage, memory.available()))


def workers(plan: Plan, survey: Survey, stage: Stage, free_bytes: int | None) -> int:
    """On each host: one for each card or core, as far as cases and memory go."""
    if plan.workers is not None:
        return plan.workers
    cards = Device.listed(plan.device)
    bounds = [min(survey.cores, _MOST_WORKERS) if cards[0].kind == "cpu" else len(cards)]
    bounds.append(survey.pretrained_cases if stage.pretrained else survey.small_cases)
    if free_bytes is not None:
        bounds.append(free_bytes // (stage.gigabytes * 10**9))
    return max(min(bounds), 1)


def check_hosts(plan: Plan) -> None:
    for host in plan.hosts:
        if host.startswith("-") or "//" in host or len(host.split()) != 1:
            raise UsageError(
                f"{host!r} is no host. Give a name or user@name, and put any options in ssh's "
                "own configuration."
            )
    if plan.hosts and plan.workers == 0:
        raise UsageError("--host needs workers. Leave out --workers=0.")


def _suites(plan: Plan, plugin: str) -> list[str]:
    return [
        *(sys.executable, "-m", "pytest", "--pyargs", "parity", "-p", f"parity.nightly.{plugin}"),
        f"--parity-device={plan.device}",
        f"--parity-reference-device={plan.reference_device}",
        *(f"--parity-port={port}" for port in plan.ports),
        *plan.passed_on,
    ]


def _timing(plan: Plan, kernels: Collection[str]) -> list[str]:
    terms = plan.timed_cases()
    if kernels:
        terms = [term for term in terms if not term.startswith("kernel=")]
        terms.append(f"kernel={','.join(sorted(kernels))}")
    return [
        *("--nightly-suite=attention", "--nightly-cases=device", "--dist=no"),
        *("--parity-attention=sweep", f"--parity-attention-select={' '.join(terms)}"),
    ]


def _spread(plan: Plan, count: int) -> list[str]:
    """Each worker carries its number, so that one that replaces a crashed one takes its card.

    Even a single worker is worth having, since the stage then outlives its crash.
    """
    if not count:
        return ["--dist=no"]
    options = ["--dist=load", f"--max-worker-restart={_RESTARTS * count * (len(plan.hosts) + 1)}"]
    python = shlex.quote(sys.executable)
    ways = ["popen"]
    for number, host in enumerate(plan.hosts):
        # With xdist's own execution model, a proxy serves one worker only.
        proxy = f"id=host{number}//execmodel=thread//ssh={host}//python={python}"
        options.append(f"--px={proxy}//chdir={Path.cwd()}")
        ways.append(f"popen//via=host{number}")
    return options + [f"--tx={way}//env:{WORKER}={n}" for n in range(count) for way in ways]
