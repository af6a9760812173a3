"""Streamed rules, dtypes and file formats, against NumPy, torch and MindSpore themselves."""

import mindspore as ms
import numpy as np
import pytest
import torch

import parity
from parity.conversion import applying, ckpt_format, copying, safetensors_format
from parity.conversion.applying import made
from parity.conversion.inverting import changed_fills, restored
from parity.conversion.reading import open_checkpoint
from parity.conversion.targets import Target
from parity.conversion.tensors import Tensor, same_bits
from parity.frameworks.torch_weights import unwrap, wrap
from parity.migration.mapping import WeightMapping

SHAPES = {"q": (384, 300), "k": (192, 300), "v": (192, 300), "t": (300, 384), "c": (96, 40, 3, 70)}
RULES = {
    "transposed": {"a": "q | transpose", "b": "c | transpose(axes=[3, 2, 0, 1])"},
    "unit axes": {"a": "q | transpose | unsqueeze(axes=[0, 2])"},
    "reshaped": {"a": "t | transpose | reshape(old=[384, 300], new=[4, 96, 300])"},
    "end to end": {"a": {"join": ["q", "k", "v"], "shares": [2, 1, 1]}},
    "by key group": {"a": {"join": ["q", "k", "v"], "shares": [2, 1, 1], "groups": 12}},
    "row by row": {"a": {"join": ["k", "v"], "groups": "rows"}},
    "joined and turned": {"a": {"join": ["t | transpose", "q"], "groups": 3, "then": "transpose"}},
    "rotary": {"a": {"join": ["t | transpose | rotary_pairs(4)", "q | rotary_halves(6, 0.5)"]}},
    "split": {f"a{i}": f"t | transpose | part({i}, 3) | transpose" for i in range(3)},
    "split by head": {
        "a": "t | transpose | part(0, 4, span=2, groups=4) | rotary_pairs(4)",
        "b": {"join": [f"t | transpose | part({i}, 4, groups=4)" for i in (3, 2)]},
    },
    "regrouped": {"a": {"join": [f"q | part({i}, 3, groups=4)" for i in range(3)]}},
    "overlapping": {"a": "q | part(0, 3, span=2)", "b": "q | part(1, 3, span=2)"},
    "held twice": {"a": "q", "b": "q | transpose"},
    "filled": {"a": {"join": ["k", "ones()", "zeros()"], "groups": 2}, "b": "ones(5)"},
}


def streamed(tensor):
    bits = np.concatenate(list(tensor.pieces())).reshape(tensor.shape)
    return unwrap(Tensor(tensor.dtype, tensor.shape, lambda: bits))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_a_streamed_rule_gives_what_the_plain_one_does_and_is_undone(rules, dtype, monkeypatch):
    monkeypatch.setattr(copying, "_SLAB", 40_000)
    monkeypatch.setattr(applying, "_RUN", 70_000)
    given = {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}
    tensors = {name: wrap(tensor) for name, tensor in given.items()}
    sources = WeightMapping.of(rules).rules
    port = {path: made(source, tensors, tensors["q"].dtype) for path, source in sources.items()}
    for path, source in sources.items():
        plain = source.make(lambda name: given[name].float().numpy())
        assert np.array_equal(streamed(port[path]).float(), plain)
        assert np.array_equal(unwrap(port[path]).float(), plain)
    back = restored(sources, port)
    assert set(back) == {name for source in sources.values() for name in source.names}
    assert all(streamed(tensor).equal(given[name]) for name, tensor in back.items())
    assert not changed_fills(sources, port)


def test_the_way_back_refuses_copies_that_differ_and_a_weight_held_in_part():
    port = {name: wrap(torch.randn(4, 4)) for name in "ab"}
    with pytest.raises(parity.CheckpointError, match="a and b both stand for q"):
        restored(WeightMapping.of({"a": "q", "b": "q"}).rules, port)
    with pytest.raises(parity.CheckpointError, match="holds only 67% of q"):
        restored(WeightMapping.of({"a": "q | part(0, 3)", "b": "q | part(2, 3)"}).rules, port)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_change_of_dtype_rounds_as_torch_does_and_every_half_survives_widening(dtype):
    kind = getattr(torch, dtype)
    values = torch.cat(
        [torch.randn(99_999) * 10.0 ** torch.randint(-9, 4, (99_999,)), torch.ones(1)]
    )
    values[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -torch.inf, -0.0])  # ties go to even
    assert same_bits(wrap(values).to(dtype, "w"), wrap(values.to(kind)))
    every = wrap(torch.arange(-(2**15), 2**15).short().view(kind))
    assert same_bits(every.to("float32", "w").to(dtype, "w"), every)


@pytest.mark.parametrize(("dtype", "value"), [("float16", 7e4), ("bfloat16", 3.4e38)])
def test_an_overflow_is_an_error(dtype, value):
    with pytest.raises(parity.CheckpointError, match=f"w holds .* infinity in {dtype}"):
        wrap(torch.tensor([1.0, value])).to(dtype, "w").read()


def of_every_kind():
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return {
        "flags": torch.tensor([True, False, True]),
        **{str(kind): torch.randn(3, 7).to(kind) for kind in floats},
        "count": torch.tensor(7),
        "scale": torch.tensor(0.5).bfloat16(),
        "größe": torch.randn(300, 50),
    }


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors"])
def test_mindspore_reads_what_is_written_and_the_reverse(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(ckpt_format, "_SLICE", 4096)  # as happens to a tensor over 512 MB
    monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 4)
    given = of_every_kind()
    tensors = {name: wrap(tensor) for name, tensor in given.items()}
    ours, theirs = (tmp_path / f"{name}.{suffix}" for name in ("ours", "theirs"))
    is_ckpt = suffix == "ckpt"
    Target(ours).write(
        ckpt_format.encode(tensors, "") if is_ckpt else safetensors_format.encode(tensors, {})
    )
    loaded = ms.load_checkpoint(str(ours), format=suffix, crc_check=is_ckpt)
    assert loaded.keys() == given.keys()
    for name, tensor in tensors.items():
        assert (str(loaded[name].dtype).lower(), loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert loaded[name].asnumpy().tobytes() == tensor.read().tobytes()
    ms.save_checkpoint(
        loaded, str(theirs), format=suffix, append_dict={"note": "words"} if is_ckpt else None
    )
    for path in (ours, theirs):
        again = open_checkpoint(path).tensors
        assert all(same_bits(again[name], tensor) for name, tensor in tensors.items())


def test_a_ckpt_cut_anywhere_or_with_any_byte_changed_is_an_error(tmp_path):
    path = tmp_path / "a.ckpt"
    Target(path).write(ckpt_format.encode({name: wrap(torch.randn(3)) for name in "ab"}, ""))
    whole = path.read_bytes()
    for place in range(len(whole)):
        for content in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
        ):
            path.write_bytes(content)
            with pytest.raises(parity.CheckpointError, match="truncated or corrupt"):
                open_checkpoint(path)
