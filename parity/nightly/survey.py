"""A pytest plugin that looks at the ports and the device in place of running tests.

It has a process of its own, so that the night's process never holds a card.
"""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

import pytest

from parity.environment import versions
from parity.errors import DeviceError, ParityError, require_mindspore
from parity.frameworks.devices import Device
from parity.nightly import storage
from parity.nightly.records import Platform, Survey
from parity.options import DTYPES
from parity.plugin import cases_of, settings_of

_PACKAGES = ("torch", "torch-npu", "transformers")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--nightly-survey", type=Path, help="where to write the survey")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int:
    try:
        require_mindspore()
        storage.save(config.option.nightly_survey, _survey(config), "the survey")
    except ParityError as error:
        raise pytest.UsageError(str(error)) from None
    return 0


def _survey(config: pytest.Config) -> Survey:
    from parity.attention.registry import find_kernels
    from parity.attention.summary import selection_of
    from parity.frameworks import hardware, mindspore_side

    given, settings = config.option, settings_of(config)
    settings.require_devices()
    for card in Device.listed(given.parity_device):
        mindspore_side.require_device(card)
    settings.use_devices()
    if given.parity_attention_select or given.parity_attention_kernel:
        selection_of(config).kernels(find_kernels(given.parity_attention_kernel))
    cases = cases_of(config)
    ports = [case.port for case in cases if not case.title]
    declared = sum(bool(port.pretrained) for port in ports)
    name = hardware.name_of(settings.device)
    if settings.reference_device.kind != "cpu":
        name += f", reference on {settings.reference_device.kind}"
    installed = {p: found.version for p in _PACKAGES for found in metadata.distributions(name=p)}
    return Survey(
        Platform(name, {**versions("mindspore"), **installed}),
        hardware.cores(),
        dtypes=[dtype for dtype in DTYPES if _has(dtype)],
        ports=[port.name for port in ports],
        ports_are_configured=bool(config.getini("parity_ports")),
        declares_checkpoints=bool(declared),
        small_cases=sum(not case.pretrained for case in cases),
        pretrained_cases=declared + sum(case.pretrained for case in cases),
    )


def _has(dtype: str) -> bool:
    from parity.frameworks import half_mindspore

    try:
        half_mindspore.require_matmul(dtype)
    except DeviceError:
        return False
    return True
