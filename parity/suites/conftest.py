"""Parametrises the suites over the declared ports."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from parity import process
from parity.attention import summary
from parity.emulation.emulating import emulating_if
from parity.errors import ParityError
from parity.fuzzing.pins import folder_of, pins_in
from parity.harness.cases import Case, Settings
from parity.options import check_profile
from parity.plugin import OUTCOME, SECTIONS, cases_of, settings_of
from parity.report.sections import Section
from parity.report.storage import to_plain
from parity.result import Result

_OF_THE_DEVICE = ("test_attention.py", "test_operators.py")
_TOLD = pytest.StashKey[set[str]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: loads a pretrained checkpoint, or is as slow")
    stack = ExitStack()
    stack.enter_context(process.dedicated())
    config.add_cleanup(stack.close)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Whoever selects ports is asking about them, and not about MindSpore's kernels."""
    if config.option.parity_recordings and collection_path.name.startswith("test_"):
        return None if collection_path.name == "test_forward.py" else True  # the rest need torch
    selects = config.option.parity_port or config.getini("parity_ports")
    if collection_path.name == "test_attention.py":
        return None if summary.is_wanted(config, bool(selects)) else True
    return True if selects and collection_path.name == "test_operators.py" else None


def pytest_make_collect_report(collector: pytest.Collector) -> pytest.CollectReport | None:
    """Set up before a suite is imported. What stops them all is told once, by the first."""
    if not isinstance(collector, pytest.Module):
        return None
    config = collector.config
    try:
        if collector.path.name in _OF_THE_DEVICE:
            settings_of(config).use_devices()
        else:
            cases_of(config)
    except ParityError as error:
        told = config.stash.setdefault(_TOLD, set())
        if str(error) in told:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        told.add(str(error))
        return pytest.CollectReport(collector.nodeid, "failed", str(error), [])
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" in metafunc.fixturenames:
        slow, cases = [pytest.mark.slow], cases_of(metafunc.config)
        marked = [pytest.param(case, id=case.name, marks=slow * case.pretrained) for case in cases]
        metafunc.parametrize("case", marked)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """The suites that are known not to apply to a case are never collected."""
    made = yield
    if not isinstance(made, list):
        return made
    return [item for item in made if _applies(item, collector.config)]


def _applies(item: Any, config: pytest.Config) -> bool:
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if not isinstance(case := given.get("case"), Case):
        return True
    suite, trains = item.path.stem.removeprefix("test_"), case.port.training is not False
    if suite == "fuzz":
        return _is_fuzzed(case, config)
    if suite == "gradients":
        return trains and _is_plain(config)
    if suite == "ranks":
        return config.option.parity_ranks is not None and _has_way(case, given["way"])
    return case.may_decode if suite == "generation" else trains or suite != "training"


def _has_way(case: Case, way: str) -> bool:
    from parity.ranks.cases import ways_of

    return way in ways_of(case.port)


def _is_plain(config: pytest.Config) -> bool:
    settings = settings_of(config)
    return settings.mode != "graph" and settings.dtype in (None, "float32")


def _is_fuzzed(case: Case, config: pytest.Config) -> bool:
    """Only a declaration, as it is built, in PyNative: a graph is compiled again for each shape."""
    if case.pretrained or case.title or case.port.fuzz is False or not _is_plain(config):
        return False
    try:
        is_on = check_profile(config.option.parity_fuzz) != "off"
        return is_on or bool(pins_in(folder_of(case.port, config.rootpath), case.port.name))
    except ParityError:  # the test says what is wrong with the pins
        return True


@pytest.fixture(autouse=True)
def _emulating(request: pytest.FixtureRequest) -> Iterator[None]:
    """In the suites about ports. Those about the device show it as it is."""
    with emulating_if(request.config.option.parity_emulate and "case" in request.fixturenames):
        yield


@pytest.fixture
def exhibit(request: pytest.FixtureRequest) -> Callable[[Section], None]:
    """Adds a section to the report, whether or not the test goes on to pass."""
    return lambda section: request.node.stash.setdefault(SECTIONS, []).append(to_plain(section))


@pytest.fixture
def check(request: pytest.FixtureRequest, case: Case) -> Callable[..., None]:
    """Runs a comparison, hands its result to the summary, and fails the test unless it passed."""

    def run(comparison: Callable[[Settings], Result | None], name: str = case.name) -> None:
        outcome: dict[str, Any] = {"name": name, "error": "The test crashed."}
        request.node.stash[OUTCOME] = outcome
        try:
            result = comparison(settings_of(request.config))
        except ParityError as error:
            failure = outcome["error"] = str(error)
        else:
            if result is None:
                del request.node.stash[OUTCOME]
                pytest.skip(
                    "The reference was not seen to decode. If it does, give a parity.Decoder."
                )
            outcome["result"] = to_plain(result)
            failure = "" if result.passed else str(result)
        if failure:
            pytest.fail(failure, pytrace=False)

    return run
