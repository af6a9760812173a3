"""Each attention kernel agrees with float64. In a sweep, those that do are timed."""

import pytest

from parity.attention.records import RIGHT, WRONG
from parity.attention.summary import ROW, selection_of
from parity.errors import ParityError
from parity.plugin import settings_of

_PLAN = pytest.StashKey()


def pytest_generate_tests(metafunc):
    config = metafunc.config
    try:
        settings, selection = settings_of(config), selection_of(config)
        if config.option.parity_attention == "sweep":  # torch is timed without determinism too
            from parity.frameworks import mindspore_side

            mindspore_side.use_device(settings.device, deterministic=False)
        settings.use_devices()
        from parity.attention.measuring import Bench
        from parity.attention.registry import find_kernels

        bench = Bench(settings.device, settings.reference_device)
        kernels = find_kernels(config.option.parity_attention_kernel)
        trials = selection.trials(kernels, bench.devices)
    except ParityError as error:
        raise pytest.Collector.CollectError(str(error)) from None

    def name(kernel, case):
        is_absent = kernel.lacks(bench.devices[kernel.framework], case.dtype)
        return "-".join([kernel.name, *([] if is_absent else [case.name]), case.dtype])

    # pytest-benchmark saves parameters as JSON, so the objects stay out of them.
    config.stash[_PLAN] = bench, trials
    metafunc.parametrize("place", range(len(trials)), ids=[name(*trial) for trial in trials])


def test_check(place, request):
    _require_right(place, request)


def test_speed(place, request, benchmark):
    _, case = request.config.stash[_PLAN][1][place]
    benchmark.group = f"{case.name} in {case.dtype}"

    def timer(call):
        benchmark(call)
        return benchmark.stats.stats.data if benchmark.stats else []

    row = _require_right(place, request, timer)
    benchmark.extra_info.update(row.to_plain(), tflops=row.tflops)


def _require_right(place, request, timer=None):
    bench, trials = request.config.stash[_PLAN]
    kernel, case = trials[place]
    row = bench.measure(kernel, case, timer)
    request.node.stash[ROW] = place, row.to_plain()
    if row.status == WRONG:
        message = f"{kernel.name} on {case.name} in {case.dtype}: {row.reason}"
        pytest.fail(message, pytrace=False)
    if row.status != RIGHT:
        pytest.skip(f"{kernel.name}: {row.reason}.")
    return row
