"""The layouts, masks and lengths of the emulated flash attention, against torch's attention."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import ops

import parity

TRIANGLE = ms.Tensor(np.triu(np.ones((2048, 2048), bool), 1))
LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True)
def emulating():
    with parity.emulate_missing_kernels():
        yield


def tensors(queries=3):
    return [
        torch.randn(2, heads, length, 16).half() for heads, length in ((4, queries), (2, 5), (2, 5))
    ]


def attention(query, key, value, mask=None, scale=0.3):
    given = (tensor.float() for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *given, mask, scale=scale, enable_gqa=True
    )


def ours(*given):
    return [ms.Tensor(tensor.numpy()) for tensor in given]


def assert_close(got, expected):
    np.testing.assert_allclose(got.float().asnumpy(), expected, atol=4e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode, diagonal", [(2, 0), (3, 2)])
def test_causal_masks_are_anchored_as_documented_in_each_layout(layout, mode, diagonal):
    given, lay = tensors(), LAYOUTS[layout]
    settings = {"scalar_value": 0.3, "input_layout": layout, "sparse_mode": mode}
    got = ops.flash_attention_score(*ours(*map(lay, given)), 4, attn_mask=TRIANGLE, **settings)
    assert_close(got, lay(attention(*given, torch.ones(3, 5, dtype=bool).tril(diagonal))))


def test_the_default_scale_is_one_and_the_shift_comes_after_it():
    given, shift = tensors(), torch.randn(1, 4, 3, 5).half()
    got = ops.flash_attention_score(*ours(*given), 4, input_layout="BNSD")
    assert_close(got, attention(*given, scale=1.0))
    got = ops.flash_attention_score(
        *ours(*given), 4, *ours(shift), scalar_value=0.3, input_layout="BNSD"
    )
    assert_close(got, attention(*given, shift.float()))
    got = ops.speed_fusion_attention(*ours(*given), 4, "BNSD", pse=ours(shift)[0], scale=0.3)[0]
    assert_close(got, attention(*given, shift.float() * 0.3))


def test_packed_sequences_do_not_see_each_other():
    given = tensors()
    packed = [tensor.transpose(1, 2).flatten(0, 1) for tensor in given]
    ends = {"actual_seq_qlen": (3, 6), "actual_seq_kvlen": (5, 10)}
    got = ops.flash_attention_score(*ours(*packed), 4, scalar_value=0.3, input_layout="TND", **ends)
    assert_close(got, attention(*given).transpose(1, 2).flatten(0, 1))


@pytest.mark.parametrize("queries", [1, 3])
def test_keys_past_their_actual_length_are_not_seen(queries):
    given, lengths = tensors(queries), [5, 2]
    query, key, value = ours(*given)
    expected = attention(*given, (torch.arange(5) < torch.tensor(lengths)[:, None])[:, None, None])
    settings = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}
    if queries == 1:
        got = ops.incre_flash_attention(
            query, [key], [value], None, lengths, scale_value=0.3, **settings
        )
    else:
        got = ops.prompt_flash_attention(
            query, key, value, None, None, lengths, scale_value=0.3, **settings
        )
    assert_close(got, expected)
    got = ops.fused_infer_attention_score(
        query, key, value, actual_seq_lengths_kv=lengths, scale=0.3, **settings
    )
    assert_close(got[0], expected)


def test_a_causal_mode_without_its_triangle_is_an_error():
    with pytest.raises(RuntimeError, match="2048, 2048"):
        ops.flash_attention_score(*ours(*tensors()), 4, input_layout="BNSD", sparse_mode=3)


def test_a_feature_that_is_not_emulated_is_refused_by_name():
    query, key, value = ours(*tensors(1))
    with pytest.raises(parity.DeviceError, match="kv_padding_size"):
        ops.incre_flash_attention(
            query,
            [key],
            [value],
            None,
            [5, 5],
            num_heads=4,
            num_key_value_heads=2,
            input_layout="BNSD",
            kv_padding_size=ms.Tensor([1]),
        )
