"""The wrong code of the faults that leave the forward pass alone."""

import math

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from parity_models.blocks import RMSNorm
from tests.catalogue.seeds import cells_at


def with_bprop(paths, bprop):
    def seed(port, undo):
        for cell in cells_at(port, paths):
            cell.__class__ = type(type(cell).__name__, (type(cell),), {"bprop": bprop})
            cell.has_bprop = True

    return seed


def freezing(*names):
    def seed(port, undo):
        for name in names:
            dict(port.parameters_and_names())[name].requires_grad = False

    return seed


def as_it_is(port, undo):
    """The fault is that the port has not followed the reference."""


def stopped_residual(self, x, bias=None, rotation=None, past=None):
    attended, present = self.attention(self.attention_norm(x), bias, rotation, past)
    x = x + attended
    return ops.stop_gradient(x) + self.feed_forward(self.feed_forward_norm(x)), present


def stopped_statistics(self, x):
    mean_square = ops.stop_gradient(ops.mean(x * x, -1, True))
    return x * ops.rsqrt(mean_square + self.epsilon) * self.weight


def stopped_gate(self, x):
    return self.down(ops.stop_gradient(self.act(self.gate(x))) * self.up(x))


def stopped_cache(self, x, bias, memory, past=None):
    """The keys and values are detached for the cache before they are used."""
    query = self.split_heads(self.query(x))
    past = [ops.stop_gradient(self.split_heads(cell(memory))) for cell in (self.key, self.value)]
    return self.attend(query, *past, bias), tuple(past)


def pooled_through_numpy(self, x):
    return self.act(self.dense(ms.Tensor(x.asnumpy()[:, 0])))


def bias_without_gradient(self, length, past=0):
    with ms._no_grad():
        return self.sound(length, past)


def stopped_result(self, *arguments):
    return ops.stop_gradient(self.sound(*arguments))


def stopped_shortcut(self, x):
    return ops.relu(self.main(x) + self.side(ops.stop_gradient(x)))


def stopped_table(self, x):
    return ops.dense(x, ops.stop_gradient(self.weight))


def gelu_without_product_rule(self, x, out, dout):
    return (dout * 0.5 * (1 + ops.erf(x / math.sqrt(2))),)


def tanh_gelu_derivative(self, x, out, dout):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    bent = 2 * ops.sigmoid(2 * inner) - 1
    slope = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return (dout * (0.5 * (1 + bent) + 0.5 * x * (1 - bent * bent) * slope),)


def softmax_diagonal_only(self, x, out, dout):
    return (dout * out * (1 - out),)


def core_without_scale(self, q, k, v, hide, out, dout):
    weights = ops.softmax(ops.masked_fill(q @ k.swapaxes(-1, -2) * 12**-0.5, hide, -1e9), -1)
    back = dout @ v.swapaxes(-1, -2)
    scores = weights * (back - (back * weights).sum(-1, keepdims=True))
    scores = ops.masked_fill(scores, hide, 0.0)
    return scores @ k, scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ dout, None


def norm_forgets_its_gain(self, x, out, dout):
    """Right for the input, and silent about the parameter."""
    scale = ops.rsqrt(ops.mean(x * x, -1, True) + self.epsilon)
    back = dout * self.weight
    return (scale * (back - x * scale * scale * ops.mean(back * x, -1, True)),)


def clipping_hook(self, x):
    y = self.sound(x)
    y.register_hook(lambda gradient: ops.clamp(gradient, -1e-3, 1e-3))
    return y


def root_of_masked_zero(self, x):
    """The branch that is not taken still has a derivative."""
    y = self.sound(x)
    return ops.where(ops.ones_like(y) > 0, y, ops.sqrt(y * 0))


def untie(port, undo):
    port.head.weight = ms.Parameter(port.head.weight.value().copy(), name="head.weight")


def gain_as_tensor(port, undo):
    norm = port.decoder.norm
    assert isinstance(norm, RMSNorm)
    gain = ms.Tensor(norm.weight.asnumpy().copy())
    del norm.weight
    norm.weight = gain


def waves_as_parameter(port, undo):
    cell = port.target_embeddings
    waves = ms.Parameter(cell.waves, name="waves")
    del cell.waves
    cell.waves = waves


def detach_pooler(reference):
    pooler = reference.bert.pooler
    pooler.forward = lambda x: pooler.activation(pooler.dense(x[:, 0].detach()))


def detach_statistics(reference):
    norm = reference.model.layers[1].input_layernorm

    def forward(x):
        mean_square = x.pow(2).mean(-1, keepdim=True).detach()
        return norm.weight * x * (mean_square + norm.variance_epsilon).rsqrt()

    norm.forward = forward


def freeze_positions(reference):
    reference.wpe.weight.requires_grad_(False)


def padding_idx_alone(port, undo):
    cell = port.embeddings
    table = cell.word_embeddings.embedding_table
    cell.word_embeddings = nn.Embedding(*table.shape, padding_idx=0)
    cell.word_embeddings.embedding_table.set_data(ms.Tensor(np.array(table.asnumpy())))
    cell.padding = None
