"""The port on several ranks agrees with its reference on one process."""

from contextlib import suppress
from functools import partial

import pytest

from parity.errors import ParityError
from parity.harness.selection import select_cases
from parity.options import check_ranks
from parity.plugin import settings_of


def pytest_generate_tests(metafunc):
    config, given = metafunc.config, metafunc.config.option
    words = {"data": None}
    if given.parity_ranks is not None:
        from parity.ranks.cases import require_plain, ways_of

        cases = []
        with suppress(ParityError):  # the other suites say why
            settings_of(config).use_devices()
            cases = select_cases(
                given.parity_port, config.getini("parity_ports"), config.rootpath, False
            )
        try:
            check_ranks(given.parity_ranks)
            require_plain(settings_of(config))
            words.update({word: None for case in cases for word in ways_of(case.port)})
        except ParityError as error:
            raise pytest.Collector.CollectError(str(error)) from None
    metafunc.parametrize("way", words)


@pytest.fixture(scope="module")
def cluster(request):
    """One launch serves every port."""
    from parity.ranks.cluster import Cluster

    given = request.config.option
    try:
        ranks = Cluster(given.parity_ranks, given.parity_device, given.parity_rank_timeout)
    except ParityError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with ranks:
        yield ranks


def test_ranks_agree(case, way, cluster, check):
    from parity.ranks.cases import compare_case
    from parity.ranks.comparison import title_of

    check(partial(compare_case, case, way, cluster), title_of(case.name, way, cluster.ranks))
