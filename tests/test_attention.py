"""Attention kernels are judged before they are timed, and the figures are what was measured."""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch

import parity
from parity import AttentionCase, AttentionKernel
from parity.attention import memory, registry
from parity.attention.cases import PATTERNS, PHASES
from parity.attention.judging import judge
from parity.attention.kernels import LAYOUTS
from parity.attention.measuring import Bench
from parity.attention.report import Report
from parity.attention.samples import by_head, draw, laid_out
from parity.attention.selection import Selection
from parity.attention.summary import is_wanted
from parity.cli import main
from parity.frameworks import attention_torch
from parity.frameworks.attention_blocked import BlockedAttention
from parity.frameworks.devices import Device
from parity.options import ATTENTION_OPTIONS

KERNELS = {kernel.name: kernel for kernel in registry.find_kernels()}
ON_CPU = {"mindspore": "cpu", "torch": "cpu"}
EXAMPLE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/attention.md").read_text(), re.DOTALL
)[1]
SMALL = ["length=8", "heads=2", "head-size=8", "pattern=causal", "phase=prefill", "dtype=fp32"]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def bench():
    return Bench(Device("cpu"), Device("cpu"))


def small(pattern="causal", length=21, **changes):
    return AttentionCase(length, pattern, **{"batch": 2, "heads": 8, "head_size": 8, **changes})


def altered(change):
    """torch's eager kernel inside a function of it and the queries, keys and values."""

    def build(case):
        attend = KERNELS["torch-eager"].build(case)
        return lambda *tensors: change(attend, *tensors)

    return AttentionKernel("altered", build, "torch")


def masked_by(allowed_of):
    def build(case):
        mask = torch.tensor(allowed_of(case))
        return lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, attn_mask=mask)

    return AttentionKernel("masked", build, "torch")


def never(call):
    pytest.fail("It was timed.")


@pytest.mark.parametrize(
    "pattern, phase, rows",
    [
        ("causal", "prefill", {0: "10000000", 7: "11111111"}),
        ("windowed", "prefill", {0: "10000000", 4: "00011000"}),
        ("padded", "prefill", {0: "11000000", 7: "11000000"}),
        ("left-padded", "prefill", {2: "00100000", 6: "00000010", 7: "00000011"}),
        ("windowed", "decode", {0: "00000011"}),
        ("padded+causal", "decode", {0: "11000000"}),
    ],
)
def test_what_the_last_sample_s_queries_see(pattern, phase, rows):
    case = small(pattern, 8, phase=phase)
    seen = np.broadcast_to(case.allowed()[-1, 0], (case.queries, 8))
    assert {row: "".join(map(str, seen[row].astype(int))) for row in rows} == rows


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("pattern", [*PATTERNS, "left-padded+windowed", "padded+windowed"])
def test_flops_count_the_pairs_that_real_queries_see(pattern, phase):
    case = small(pattern, phase=phase)
    pairs = (case.allowed()[:, 0] & case.real_queries()[:, :, None]).sum()
    assert case.flops == 4 * pairs * 8 * 8 == replace(case, backward=True).flops / 3


def test_the_reference_is_torch_s_attention_in_float64():
    case = small("left-padded+windowed+grouped", 300, backward=True)
    arrays = draw(case)
    *inputs, upstream = (torch.tensor(array).double().requires_grad_() for array in arrays)
    mask = torch.tensor(case.allowed())
    output = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    expected = [output, *torch.autograd.grad(output, inputs, upstream)]
    for found, truth in zip(attention_torch.reference(case, arrays), expected, strict=True):
        np.testing.assert_allclose(found, truth.detach(), atol=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    array = np.arange(2 * 3 * 5 * 7).reshape(2, 3, 5, 7)
    sizes = {"B": 2, "N": 3, "S": 5, "D": 7, "H": 21}
    assert laid_out(array, layout).shape == tuple(sizes[axis] for axis in layout)
    assert np.array_equal(by_head(laid_out(array, layout), layout, 7), array)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("pattern", [*PATTERNS, "left-padded+windowed+grouped"])
def test_the_blocked_kernel_on_many_uneven_tiles(bench, pattern, dtype):
    kernel = AttentionKernel("tiled", lambda case: BlockedAttention(case, tile=4))
    for changes in ({"backward": True}, {"phase": "decode"}):
        assert bench.measure(kernel, small(pattern, dtype=dtype, **changes)).reason == ""


@pytest.mark.parametrize("name", ["mindspore-eager", "mindspore-blocked", "torch-sdpa"])
def test_a_length_of_one_is_right_and_spoils_no_later_gradient(bench, name):
    for length in (1, 5):
        case = small("grouped", length, backward=True, batch=1, heads=4)
        assert bench.measure(KERNELS[name], case).reason == ""


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda f, q, k, v: f(q * 1.001, k, v), "the output is off by"),
        (lambda f, q, k, v: f(q.half().float(), k, v), "the output is off by"),
        (lambda f, q, k, v: f(q, 1.01 * k - 0.01 * k.detach(), v), "the keys' gradient is off"),
        (lambda f, q, k, v: f(q, k, v) * torch.nan, "the output is not finite"),
        (lambda f, q, k, v: f(q, k, v).double(), "it returns float64, not float32"),
        (lambda f, q, k, v: 1 / 0, f"ZeroDivisionError: division by zero (from {__file__}:"),
    ],
)
def test_a_wrong_kernel_gets_no_time(bench, change, reason):
    row = bench.measure(altered(change), small(backward=True), never)
    assert (row.status, row.median, row.first_call, row.peak_bytes) == ("wrong", None, None, None)
    assert reason in row.reason
    assert not json.loads(json.dumps(Report([row]).to_plain(), allow_nan=False))["passed"]


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda f, q, k, v: f(q, k, v)[:1], "has shape (1, 8, 21, 8), not (2, 8, 21, 8)"),
        (lambda f, q, k, v: (f(q, k, v),), "it returns a tuple"),
        (lambda f, q, k, v: f(q, k, v) + 0 * v.mul_(2), "on the second call"),
    ],
)
def test_nor_does_one_that_misbehaves(bench, change, reason):
    assert reason in bench.measure(altered(change), small(), never).reason


@pytest.mark.parametrize("phase, length", [("prefill", 128), ("decode", 4096)])
@pytest.mark.parametrize("pattern", ["windowed", "left-padded"])
def test_one_key_too_many_shows_even_in_bfloat16(bench, pattern, phase, length):
    case = small(pattern, length, phase=phase, dtype="bfloat16", heads=2, head_size=64)
    wider = masked_by(lambda case: case.allowed() | np.roll(case.allowed(), -1, -1))
    assert bench.measure(masked_by(AttentionCase.allowed), case).status == "right"
    assert bench.measure(wider, case).status == "wrong"


@pytest.mark.parametrize("own, found, right", [(1, 10, False), (4, 10, True), (40, 30, False)])
def test_a_near_miss_in_half_precision_is_held_to_torch_s_own_error(own, found, right):
    case, unit = small(dtype="float16"), 2.0**-11
    (exact,) = attention_torch.reference(case, draw(case))
    off, torch_s = ([exact * (1 + roundings * unit)] for roundings in (found, own))
    assert (judge(off, [exact], case, "BNSD", lambda: torch_s).fault == "") is right


def test_hidden_positions_are_not_judged(bench):
    case = small("left-padded", backward=True)
    hidden = torch.tensor(~case.real_queries())[:, None, :, None]
    kernel = altered(lambda f, *qkv: f(*qkv).masked_fill(hidden, torch.nan))
    assert bench.measure(kernel, case).status == "right"


def test_the_figures_are_the_timer_s_and_the_first_call_is_not_among_them(bench):
    calls = []

    def timer(call):
        assert calls, "the first call, which compiles, would be timed"
        return [1, 2, 3, 4, 50]

    row = bench.measure(altered(lambda f, *qkv: calls.append(1) or f(*qkv)), small(), timer)
    baseline = bench.measure(KERNELS["torch-sdpa"], small(), lambda call: [2])
    report = Report([row, baseline])
    assert (row.median, row.spread, row.rounds, report.ratio(row)) == (3, 2, 5, 1.5)
    assert row.tflops == small().flops / 3e12 and row.first_call is not None
    assert re.search(r"altered +3000 +2000 +\S+ +1.5 ", "\n".join(report.lines()))
    assert Report([row, replace(baseline, case=small("full"))]).ratio(row) is None


def test_a_case_too_large_for_memory_is_not_started(bench, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 4 << 30)
    case = AttentionCase(4096, backward=True)
    row = bench.measure(replace(KERNELS["mindspore-eager"], build=never), case)
    assert row.status == "too large" and "4.3 GB is free" in row.reason
    assert memory.needed(KERNELS["mindspore-blocked"], case, True) < 2 << 30


def test_no_kernel_is_judged_on_a_card_that_another_has_spoilt(monkeypatch):
    def refuse(*_):
        monkeypatch.setattr(torch.cpu, "synchronize", refuse)
        raise RuntimeError("an illegal memory access was encountered")

    bench = Bench(Device("cpu"), Device("cpu"))
    assert bench.measure(altered(refuse), small()).status == "wrong"
    with pytest.raises(parity.DeviceError, match="since altered failed on it"):
        bench.measure(KERNELS["torch-sdpa"], small())


def test_a_refused_allocation_is_no_fault(bench):
    greedy = altered(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert bench.measure(greedy, small()).status == "too large"


@on_linux
def test_a_container_s_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    for name, text in {"max": "5000", "current": "3000", "stat": "inactive_file 500"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.available() == 2500


@on_linux
@pytest.mark.parametrize("ones", [torch.ones, ms.ops.ones])
def test_peak_memory_sees_what_is_freed_or_reused(ones):
    def call():
        ones((16 << 20,))

    call()
    assert memory.peak_of(call)[1] == pytest.approx(64 << 20, rel=0.15)
    assert memory.peak_of(lambda: None)[1] < 8 << 20


@on_linux
@pytest.mark.nightly
@pytest.mark.parametrize("backward", [False, True])
def test_the_blocked_kernel_s_memory_is_linear(bench, backward):
    def peak(name, length):
        case = AttentionCase(length, "full", backward=backward, heads=2)
        return bench.measure(KERNELS[name], case, lambda call: []).peak_bytes

    assert peak("mindspore-blocked", 4096) < 6 * peak("mindspore-blocked", 1024)
    assert peak("mindspore-eager", 4096) > 10 * peak("mindspore-eager", 1024)


def test_a_check_takes_each_kernel_in_one_dtype_and_lists_an_absent_one_once():
    trials = Selection.parse([], sweep=False).trials(list(KERNELS.values()), ON_CPU)
    names = [kernel.name for kernel, _ in trials]
    assert set(names) == set(KERNELS) and names.count("ascend-flash") == 1
    devices = {**ON_CPU, "mindspore": "ascend"}
    on_card = Selection.parse([], sweep=False).trials(list(KERNELS.values()), devices)
    fused = [(kernel, case) for kernel, case in on_card if kernel.name.startswith("ascend")]
    assert len(fused) == 22 and not any(kernel.declines(case) for kernel, case in fused)
    assert {case.dtype for _, case in fused} == {"float16"}


@pytest.mark.parametrize(
    "options, ports, wanted",
    [
        ([], False, True),
        ([], True, False),
        (["--parity-attention=off"], False, False),
        (["--parity-attention=sweep"], True, True),
        (["--parity-attention-kernel=mine.py"], True, True),
    ],
)
def test_selecting_ports_leaves_the_suite_out_unless_it_is_asked_for(options, ports, wanted):
    parser = argparse.ArgumentParser()
    for name, settings in ATTENTION_OPTIONS.items():
        parser.add_argument(f"--parity-{name}", **settings)
    assert is_wanted(argparse.Namespace(option=parser.parse_args(options)), ports) is wanted


def test_a_sweep_has_every_case_and_keeps_the_baseline():
    cases = Selection.parse([], sweep=True).cases()
    assert len(cases) == 3 * 6 * (6 * 2 + 5) and {c.length for c in cases} >= {128, 4096}
    kernels = Selection.parse(["kernel=*-blocked"], sweep=True).kernels(list(KERNELS.values()))
    assert [kernel.name for kernel in kernels] == ["torch-sdpa", "mindspore-blocked"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["lenght=8"], "Did you mean 'length'?"),
        (["length="], "Write KEY=VALUE"),
        (["length=0"], "from 1 up"),
        (["pattern=casual"], "Did you mean 'causal'?"),
        (["pattern=padded+left-padded"], "contradict"),
        (["dtype=int8"], "not a dtype"),
        (["phase=decode", "pass=backward"], "decoding has no backward pass"),
        (["kernel=mindspore-eagre"], "Did you mean 'mindspore-eager'"),
        (["--kernel", "json"], "json has no parity.AttentionKernel"),
        (["--rounds", "0"], "--rounds"),
        (["kernel=ascend-*"], "No kernel could run"),
    ],
)
def test_misuse_of_the_command(arguments, message, capsys, tmp_path):
    assert main(["attention", *arguments, "--reports", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"name": "two words"}, "no name"),
        ({"build": None}, "build must be a function"),
        ({"framework": "pytorch"}, "Did you mean 'torch'?"),
        ({"supports": ["cpu"]}, "each device its dtypes"),
        ({"supports": {"npu": ["float16"]}}, "'npu' is not a device"),
        ({"supports": {"cpu": "float32"}}, "give a list"),
        ({"layout": "BHSD"}, "not a layout"),
    ],
)
def test_a_bad_declaration(fields, message):
    with pytest.raises(parity.UsageError, match=re.escape(message)):
        AttentionKernel(**{"name": "mine", "build": never, **fields})


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The manual's kernel, and one that forgets the scale."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(EXAMPLE)
    unscaled = EXAMPLE.replace("case.scale", "1.0").replace('"mine"', '"unscaled"')
    (tmp_path / "unscaled.py").write_text(unscaled)
    yield tmp_path
    for name in ("mine", "unscaled"):
        sys.modules.pop(name, None)


def results_in(path):
    document = json.loads(path.read_text())
    assert (document["format"], document["version"]) == ("parity-attention", 1)
    (run,) = document["runs"]
    assert (run["device"], run["dtype"], run["mindspore"]) == ("cpu", "float32", ms.__version__)
    return {result["kernel"]: result for result in run["results"]}


def test_an_entry_point_adds_a_kernel(project, monkeypatch):
    point = EntryPoint("mine", "mine:MINE", "parity.attention")
    monkeypatch.setattr(registry, "entry_points", lambda group: [point] * (group == point.group))
    assert main(["attention", "kernel=mine", "length=8"]) == 0
    (project / "again.py").write_text(EXAMPLE)
    with pytest.raises(parity.UsageError, match="Two attention kernels are named 'mine'"):
        registry.find_kernels(["again.py"])


def require_a_sweep(path, printed):
    results = results_in(path)
    mine, sdpa, wrong = (results[name] for name in ("mine", "torch-sdpa", "unscaled"))
    assert mine["ratio_to_sdpa"] == mine["median"] / sdpa["median"] and mine["rounds"] >= 2
    assert (wrong["status"], wrong["median"]) == ("wrong", None)
    assert results["ascend-flash"]["reason"] == "it runs only on ascend"
    assert "WRONG unscaled" in printed and "Not run: ascend-flash: it runs only on" in printed


SELECTED = [*SMALL, "pass=backward", "kernel=mine,unscaled,ascend-flash"]


def test_the_command_sweeps_and_a_later_check_keeps_its_times(project, capsys):
    command = ["attention", *SELECTED, "--kernel", "mine.py", "--kernel", "unscaled.py:MINE"]
    assert main([*command, "--sweep", "--rounds=2", "--seconds=0"]) == 1
    printed = capsys.readouterr().out
    assert main(command) == 1
    require_a_sweep(project / "reports/attention.json", printed)
    assert results_in(project / "reports/attention-checks.json")["mine"]["median"] is None


def test_torch_s_kernels_run_alone_where_mindspore_is_absent(project):
    code = f"""
import sys
sys.modules["mindspore"] = None
from parity.cli import main
assert main(["attention", "--device=gpu"]) == 2
sys.exit(main(["attention", *{SMALL}]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "give --reference-device=gpu" in done.stderr, done.stderr
    assert "no MindSpore, torch" in done.stdout and re.search("torch-eager +1 of 1", done.stdout)


def sweep_under_pytest(*options):
    command = [sys.executable, "-m", "pytest", "--pyargs", "parity.suites.test_attention"]
    command += ["--parity-attention=sweep", f"--parity-attention-select={' '.join(SELECTED)}"]
    command += [f"--parity-attention-kernel={name}.py" for name in ("mine", "unscaled")]
    own = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    done = subprocess.run(
        [*command, *options], capture_output=True, text=True, timeout=300, env=own
    )
    assert "1 failed, 2 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    return done.stdout


def test_pytest_benchmark_times_the_right_kernels(project):
    printed = sweep_under_pytest("--benchmark-max-time=0.01", "--benchmark-only")
    require_a_sweep(project / "reports/attention.json", printed)
    assert "benchmark 'prefill-causal-1x2x8x8-backward in float32': 2 tests" in printed


@pytest.mark.nightly
def test_under_xdist_it_checks_and_says_that_nothing_was_timed(project):
    assert "Nothing was timed" in sweep_under_pytest("-n1")
    mine = results_in(project / "reports/attention-checks.json")["mine"]
    assert (mine["status"], mine["median"]) == ("right", None)
