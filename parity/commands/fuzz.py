"""``parity fuzz``: compare ports on many configs and inputs."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.emulation.emulating import emulating_if
from parity.errors import ParityError, UsageError
from parity.options import FUZZ_CASES, OPTIONS

if TYPE_CHECKING:
    from parity.fuzzing.records import FuzzResult
    from parity.harness.cases import Settings
    from parity.harness.port import Port
    from parity.report.run import Run


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "fuzz",
        help="compare ports on many configs and inputs, and shrink what fails",
        description="Compare ports on many configs and inputs, and shrink a case that fails.",
        epilog="Exit code: 0 if every case agrees, 1 if one does not, 2 if a port could not run or "
        "most of its cases were discarded.",
    )
    add = parser.add_argument
    add("ports", nargs="+", metavar="PORT", help="a name such as bert, file.py:name or module:name")
    counts = ", ".join(f"{name} draws {count}" for name, count in FUZZ_CASES.items() if count)
    add("--profile", default="quick", help=f"{counts}; off runs the pinned cases (default: quick)")
    add("--cases", type=int, metavar="N", help="how many cases to draw")
    add("--seed", type=int, metavar="N", help="default: 0, and for nightly a new one")
    add("--replay", metavar="CASE", help="run one case: JSON as a failure prints it, or its file")
    add("--pin", action="store_true", help="save each counterexample, or the replayed case")
    add("--pins", metavar="FOLDER", help="the pinned cases (default: fixtures/counterexamples)")
    add("--list", action="store_true", help="show what would be drawn, and run nothing")
    for name in ("device", "reference-device", "limits", "emulate", "reports"):
        add(f"--{name}", **OPTIONS[name])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.harness.cases import Settings
    from parity.harness.registry import find_ports, spec_of
    from parity.options import check_profile
    from parity.report.run import Check, NotRun, Run, asked_for
    from parity.report.saving import publish

    check_profile(arguments.profile)
    settings = Settings.of(arguments)
    settings.require_devices()
    settings.use_devices()
    ports = find_ports(arguments.ports, (), Path.cwd())
    if arguments.replay is not None and len(ports) > 1:
        raise UsageError(f"--replay runs one port, and {len(ports)} are named. Give file.py:name.")
    codes, runs = [], []
    for port in ports:
        spec = spec_of(port, arguments.ports, (), Path.cwd())
        try:
            found = _run_one(port, spec, arguments, settings, partial(progress, port.name))
        except ParityError as error:
            codes.append(COULD_NOT_RUN)
            name, on = f"{port.name}-fuzz", asked_for(arguments.device, None)
            command = _command(spec, arguments, arguments.seed)
            check = Check(port.name, "fuzz", *on, "failed", str(error), command, name)
            runs.append(Run(not_run=[NotRun(name, str(error))], checks=[check]))
            print(f"parity: {error}", file=sys.stderr)
            continue
        if found is not None:
            runs.append(_run_of(found, arguments, _command(spec, arguments, found.seed)))
            codes.append(DIVERGES if found.counterexamples else AGREES if found else COULD_NOT_RUN)
    if not arguments.list:
        print(publish(arguments.reports, Run.merged(runs)))
    return max(codes, default=AGREES)


def _command(spec: str, arguments: argparse.Namespace, seed: int | None) -> str:
    given = {name: getattr(arguments, name) for name in ("profile", "cases", "replay", "pins")}
    options = [f"--{name}={v}" for name, v in {**given, "seed": seed}.items() if v is not None]
    return reproducing.command("fuzz", [spec], options + _flags(arguments))


def _flags(arguments: argparse.Namespace) -> list[str]:
    return reproducing.flags(vars(arguments), ("device", "reference-device", "limits", "emulate"))


def _run_of(found: FuzzResult, arguments: argparse.Namespace, command: str) -> Run:
    from parity.fuzzing.sections import first_comparison, fuzz_section
    from parity.report.run import Check, Run, asked_for

    result, replay = first_comparison(found)
    command = reproducing.with_options(replay, _flags(arguments)) if replay else command
    if result is None:
        return Run.showing(fuzz_section(found), asked_for(arguments.device, None), command)
    check = Check.of(result, found.name, "fuzz", command)
    return Run([result], [], [replace(fuzz_section(found), ran_on=check.ran_on)], [check])


def _run_one(
    port: Port, spec: str, arguments: argparse.Namespace, settings: Settings, progress: Any
) -> FuzzResult | None:
    from parity.fuzzing import pins, running
    from parity.fuzzing.records import listing
    from parity.fuzzing.subject import Subject

    if port.fuzz is False:
        raise UsageError(f"Port {port.name!r} declares fuzz=False. Remove that to fuzz it.")
    if arguments.list:
        with emulating_if(settings.emulate):
            print(port.name, *listing(Subject(port).space), sep="\n  ")
        return None
    folder = Path(arguments.pins) if arguments.pins else pins.folder_of(port, Path.cwd())
    if arguments.replay is not None:
        case = pins.replayed(arguments.replay, port.name)
        result = running.replay(port, case, spec, settings)
        worth = [] if result.problems else [(case.values, "")]
    else:
        result = running.fuzz(
            port,
            arguments.profile,
            cases=arguments.cases,
            seed=arguments.seed,
            pins=folder,
            spec=spec,
            settings=settings,
            progress=progress,
        )
        worth = [(found.values, f"It failed {found.when}.") for found in result.counterexamples]
    print(result, flush=True)
    for values, note in worth if arguments.pin else ():
        if all(values != pin.values for pin in pins.pins_in(folder, port.name)):
            print(f"Pinned: {pins.write_pin(folder, port.name, values, note)}")
    return result
