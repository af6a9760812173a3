"""The calls of Ascend's kernels, against emulated ones that do what MindSpore documents."""

import inspect
from dataclasses import replace

import pytest
from mindspore import ops

import parity
from parity.attention.cases import PATTERNS, AttentionCase
from parity.attention.measuring import Bench
from parity.frameworks import attention_ascend
from parity.frameworks.devices import Device

KERNELS = {kernel.name: kernel for kernel in attention_ascend.KERNELS}
ON_CPU = {name: replace(k, supports={"cpu": ["float16"]}) for name, k in KERNELS.items()}
FUNCTIONS = {
    "ascend-flash": "flash_attention_score",
    "ascend-prompt": "prompt_flash_attention",
    "ascend-incre": "incre_flash_attention",
}
SIGNATURES = {name: inspect.signature(getattr(ops, name)) for name in FUNCTIONS.values()}


@pytest.fixture
def run(monkeypatch):
    """``spoil`` may change the arguments on their way to the installed function."""

    def run(name, case, spoil=lambda arguments: None):
        function = FUNCTIONS[name]
        real = getattr(ops, function)

        def stand_in(*args, **kwargs):
            bound = SIGNATURES[function].bind(*args, **kwargs)
            spoil(bound.arguments)
            bound.apply_defaults()
            assert name == "ascend-flash" or bound.arguments["inner_precise"] == 0
            return real(*bound.args, **bound.kwargs)

        monkeypatch.setattr(ops, function, stand_in)
        with parity.emulate_missing_kernels():
            return Bench(Device("cpu"), Device("cpu")).measure(ON_CPU[name], case)

    return run


def small(pattern, phase="prefill", **changes):
    shape = {"dtype": "float16", "batch": 2, "heads": 8, "head_size": 16, **changes}
    return AttentionCase(24, pattern, phase, **shape)


@pytest.mark.parametrize("pattern", [*PATTERNS, "left-padded+windowed+grouped", "padded+causal"])
@pytest.mark.parametrize(
    "name, phase, backward",
    [
        ("ascend-flash", "prefill", True),
        ("ascend-flash", "decode", False),
        ("ascend-prompt", "prefill", False),
        ("ascend-incre", "decode", False),
    ],
)
def test_the_documented_kernel_gives_attention(run, name, phase, backward, pattern):
    row = run(name, small(pattern, phase, backward=backward))
    assert (row.status, row.reason) == ("right", "")


def forget(name):
    return lambda arguments: arguments.pop(name)


def invert(arguments):
    arguments["attn_mask"] = ~arguments["attn_mask"]


def default_reach(arguments):
    del arguments["next_tokens"], arguments["sparse_mode"]


@pytest.mark.parametrize(
    "name, case, spoil",
    [
        ("ascend-flash", small("causal"), forget("scalar_value")),
        ("ascend-prompt", small("causal"), forget("scale_value")),
        ("ascend-incre", small("causal", "decode"), forget("scale_value")),
        ("ascend-flash", small("padded"), invert),
        ("ascend-incre", small("left-padded", "decode"), invert),
        ("ascend-prompt", small("padded"), default_reach),
        ("ascend-flash", small("windowed"), lambda given: given.update(pre_tokens=6)),
    ],
)
def test_each_trap_of_the_interface_would_be_caught(run, name, case, spoil):
    row = run(name, case, spoil)
    assert row.status == "wrong" and row.reason.startswith("the output is off by")


@pytest.mark.parametrize(
    "name, case, reason",
    [
        ("ascend-flash", small("full", head_size=24), "multiple of 16"),
        ("ascend-flash", small("full", head_size=528), "at most 512"),
        ("ascend-flash", small("full", heads=257), "at most 256"),
        ("ascend-prompt", small("full", head_size=24, dtype="bfloat16"), "multiple of 16"),
        ("ascend-prompt", small("full", head_size=24, batch=129), "at most 128"),
        ("ascend-prompt", small("grouped", heads=65), "at most 64 heads"),
        ("ascend-prompt", small("full", backward=True), "no backward"),
        ("ascend-incre", small("full"), "only for decode"),
    ],
)
def test_documented_limits_are_reasons_not_to_run(name, case, reason):
    assert reason in KERNELS[name].declines(case)


@pytest.mark.parametrize("name", KERNELS)
def test_the_real_function_takes_the_arguments_and_lacks_only_a_cpu_kernel(name):
    case = small("left-padded", KERNELS[name].phases[0])
    row = Bench(Device("cpu"), Device("cpu")).measure(ON_CPU[name], case)
    assert row.status == "unsupported" and "FlashAttention" in row.reason, row.reason
