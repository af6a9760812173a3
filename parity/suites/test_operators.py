"""MindSpore's kernels agree with float64 torch, but for the faults that are on record."""

from dataclasses import replace

import pytest

from parity.errors import ParityError
from parity.operators.records import EXACT, GRADIENT, MISSING, VALUE
from parity.operators.report import describe
from parity.plugin import KERNEL, settings_of


class KnownFault(pytest.fail.Exception):
    """The only failure that is expected, so that an inexact kernel may not turn wrong."""


def pytest_generate_tests(metafunc):
    settings = settings_of(metafunc.config)
    try:
        settings.use_devices()
    except ParityError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    from parity.operators.catalogue import OPERATORS
    from parity.operators.known import known_on
    from parity.operators.measuring import platform_of

    on = platform_of(settings.device, settings.dtype)
    faults = known_on(on)
    strict = settings.device.kind == "cpu"  # a card's faults are read from MindSpore's source
    aspect = metafunc.function.__name__.removeprefix("test_")

    def parameter(operator, probe):
        known = faults.get((operator.name, probe, aspect))
        reason = f"{known} in MindSpore {on.mindspore} on {on.device} in {on.dtype}"
        marks = [pytest.mark.xfail(reason=reason, raises=KnownFault, strict=strict)] * bool(known)
        return pytest.param(operator, probe, on, known, id=f"{operator.name}-{probe}", marks=marks)

    checks = [(op, probe) for op in OPERATORS for probe, kind in op.checks() if kind == aspect]
    metafunc.parametrize("operator, probe, on, known", [parameter(*each) for each in checks])


def test_value(operator, probe, on, known, request):
    _require(operator, probe, VALUE, on, known, request)


def test_gradient(operator, probe, on, known, request):
    _require(operator, probe, GRADIENT, on, known, request)


def _require(operator, probe, aspect, on, known, request):
    from parity.operators.measuring import check

    finding = check(operator, probe, aspect, on.dtype, mend=False)
    request.node.stash[KERNEL] = vars(on), vars(replace(finding, known=known))
    if finding.verdict == MISSING:
        pytest.skip(f"{operator.name}: on {on.device}, MindSpore has {finding.detail}.")
    if finding.verdict != EXACT:
        failure = KnownFault if finding.verdict == known else pytest.fail.Exception
        command = f"parity doctor '{operator.name}' --device={on.device} --dtype={on.dtype}"
        message = f"{operator.name}: {describe(finding)}\nFor a way round, run: {command}"
        raise failure(message, pytrace=False)
