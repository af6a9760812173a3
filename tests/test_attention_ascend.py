"""The calls of Ascend's kernels, against stand-ins that do what MindSpore's docstrings say."""

import inspect
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
from mindspore import ops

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
TRIANGLE = np.triu(np.ones((2048, 2048), bool), 1)


def discarded(given, batch, queries, keys):
    """What a mask and a sparse mode hide."""
    mask, mode = given["attn_mask"], given["sparse_mode"]
    if mask is None:
        assert mode == 0
        return np.zeros((queries, keys), bool)
    assert mask.dtype == ms.bool_
    mask = mask.asnumpy()
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (mode in (3, 4))
    outside = (ahead > given["next_tokens"]) | (-ahead > given["pre_tokens"])
    if mode in (0, 1):
        assert mask.shape in [(queries, keys), (batch, 1, queries, keys)]
        return mask | outside if mode == 0 else mask
    assert mode in (2, 3, 4) and np.array_equal(mask, TRIANGLE)
    return outside if mode == 4 else ahead > 0


def attend(given, key, value, heads, key_heads, scale, hidden):
    query = given["query"]
    assert given["input_layout"] == "BNSD" and type(scale) is float
    assert query.dtype == key.dtype == value.dtype == ms.float16 and key.shape == value.shape
    assert (query.shape[1], key.shape[1]) == (heads, key_heads)
    owners = ms.Tensor(np.arange(heads) // (heads // key_heads))
    key, value = (ops.gather(tensor.float(), owners, 1) for tensor in (key, value))
    bias = ms.Tensor(np.where(hidden, -1e30, 0).astype(np.float32))
    scores = ops.bmm(query.float(), key.swapaxes(2, 3)) * scale + bias
    return ops.bmm(ops.softmax(scores, -1), value).astype(query.dtype)


def flash_attention_score(given):
    query, key = given["query"], given["key"]
    assert query.shape[3] % 16 == 0 and given["keep_prob"] == 1
    hidden = discarded(given, query.shape[0], query.shape[2], key.shape[2])
    heads = given["head_num"], key.shape[1]
    return attend(given, key, given["value"], *heads, given["scalar_value"], hidden)


def infer(given, key, value, hidden):
    assert given["inner_precise"] == 0, "the default trades accuracy for speed"
    heads = given["num_heads"], given["num_key_value_heads"] or given["num_heads"]
    return attend(given, key, value, *heads, given["scale_value"], hidden)


def prompt_flash_attention(given):
    query, key = given["query"], given["key"]
    hidden = discarded(given, query.shape[0], query.shape[2], key.shape[2])
    return infer(given, key, given["value"], hidden)


def incre_flash_attention(given):
    assert isinstance(given["key"], list | tuple) and isinstance(given["value"], list | tuple)
    (key,), (value,), mask = given["key"], given["value"], given["attn_mask"]
    assert given["query"].shape[2] == 1
    assert mask is None or (mask.dtype, mask.shape) == (ms.bool_, (len(key), 1, 1, key.shape[2]))
    return infer(given, key, value, False if mask is None else mask.asnumpy())


@pytest.fixture
def run(monkeypatch):
    """Arguments are bound to the installed function's signature, and get its defaults."""

    def run(name, case, spoil=lambda arguments: None):
        function = FUNCTIONS[name]

        def stand_in(*args, **kwargs):
            bound = SIGNATURES[function].bind(*args, **kwargs)
            spoil(bound.arguments)
            bound.apply_defaults()
            return globals()[function](bound.arguments)

        monkeypatch.setattr(ops, function, stand_in)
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
