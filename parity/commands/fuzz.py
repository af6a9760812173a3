"""``parity fuzz``: compare ports on many configs and inputs."""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, complain, stopwatch
from parity.emulation.emulating import emulating_if
from parity.errors import ParityError, UsageError
from parity.options import FUZZ_CASES, OPTIONS, check_profile

if TYPE_CHECKING:
    from parity.commands.findings import Findings
    from parity.fuzzing.records import FuzzResult
    from parity.harness.cases import Progress, Settings
    from parity.harness.port import Port

_SHARED = ("device", "reference-device", "limits", "emulate", "reports")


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
    profiles = f"{counts}; off runs the pinned cases (default: quick)"
    add("--profile", "--fuzz", default="quick", help=profiles)
    add("--cases", type=int, metavar="N", help="how many cases to draw")
    add(
        "--seed", "--fuzz-seed", type=int, metavar="N", help="default: 0, and for nightly a new one"
    )
    add("--replay", metavar="CASE", help="run one case: JSON as a failure prints it, or its file")
    add("--pin", action="store_true", help="save each counterexample, or the replayed case")
    add("--pins", metavar="FOLDER", help="the pinned cases (default: fixtures/counterexamples)")
    add("--list", action="store_true", help="show what would be drawn, and run nothing")
    for name in _SHARED:
        add(f"--{name}", **OPTIONS[name])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.commands.findings import reported
    from parity.harness.cases import Settings
    from parity.harness.registry import find_ports, require_known, spec_of

    check_profile(arguments.profile)
    require_known(arguments.ports)
    settings = Settings.of(arguments)
    settings.require_devices()
    settings.use_devices()
    ports = find_ports(arguments.ports, (), Path.cwd())
    if arguments.replay is not None and len(ports) > 1:
        raise UsageError(f"--replay runs one port, and {len(ports)} are named. Give file.py:name.")
    if arguments.list:
        with emulating_if(settings.emulate):
            return max(map(_list, ports))
    codes = []
    with reported(arguments) as found:
        for port in ports:
            spec = spec_of(port, arguments.ports, (), Path.cwd())
            command = _command(spec, arguments, arguments.seed)
            found.begin(port.name, "fuzz", command)
            try:
                result = _fuzz(port, spec, arguments, settings, partial(progress, port.name))
            except ParityError as error:
                found.add_error(error, f"{port.name}-fuzz", port.name, "fuzz", command)
                codes.append(COULD_NOT_RUN)
                continue
            _add(found, result, spec, arguments)
            codes.append(
                DIVERGES if result.counterexamples else AGREES if result else COULD_NOT_RUN
            )
    return max(codes)


def _list(port: Port) -> int:
    from parity.fuzzing.records import listing
    from parity.fuzzing.subject import Subject

    try:
        _require_fuzzed(port)
        print(port.name, *listing(Subject(port).space), sep="\n  ")
    except ParityError as error:
        complain(error)
        return COULD_NOT_RUN
    return AGREES


def _require_fuzzed(port: Port) -> None:
    if port.fuzz is False:
        raise UsageError(f"Port {port.name!r} declares fuzz=False. Remove that to fuzz it.")


def _command(spec: str, arguments: argparse.Namespace, seed: int | None) -> str:
    given = {name: getattr(arguments, name) for name in ("profile", "cases", "replay", "pins")}
    options = [f"--{name}={v}" for name, v in {**given, "seed": seed}.items() if v is not None]
    return reproducing.command(
        "fuzz", [spec], options + reproducing.flags(vars(arguments), _SHARED)
    )


def _add(found: Findings, result: FuzzResult, spec: str, arguments: argparse.Namespace) -> None:
    from parity.fuzzing.sections import first_comparison, fuzz_section
    from parity.report.run import Check, Run

    first, replay = first_comparison(result, vars(arguments))
    section, command = fuzz_section(result), replay or _command(spec, arguments, result.seed)
    if first is None:
        found.run.extend(Run.showing(section, found.on, command))
    else:
        check = Check.of(first, result.name, "fuzz", command)
        found.run.extend(Run([first], [], [replace(section, ran_on=check.ran_on)], [check]))


def _fuzz(
    port: Port, spec: str, arguments: argparse.Namespace, settings: Settings, progress: Progress
) -> FuzzResult:
    from parity.fuzzing import pins, running

    _require_fuzzed(port)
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
