"""The bundled ports, cut among two ranks, against transformers' models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mindspore import nn, ops
from transformers import LlamaForCausalLM

import parity
from parity.frameworks.devices import Device
from parity.harness.cases import Case, Settings
from parity.harness.registry import load_ports
from parity.ranks.cases import compare_case
from parity.ranks.cluster import Cluster
from parity.ranks.declaration import DataParallel, Pipeline, TensorParallel
from parity_models import parallel
from parity_models.blocks import FeedForward
from parity_models.blocks.attention import Attention
from parity_models.parallel.layers import RowParallel

pytestmark = pytest.mark.nightly

CPU = Device("cpu")
NAMES = ["bert", "bert-masked-lm", "gpt2-lm", "qwen2", "vit"]


@pytest.fixture(scope="module")
def compare():
    with Cluster(2, CPU) as cluster:

        def run(port, way):
            case = Case(replace(port, parallel=way))
            return compare_case(case, way.kind, cluster, Settings(CPU, CPU))

        yield run


def port_named(name):
    return load_ports(name, Path.cwd())[0]


def culprits(result):
    return [(culprit.path, culprit.rank, culprit.cause) for culprit in result.culprits]


def divided(port, unreduced=None):
    """The way to cut its attentions and feed-forwards. One of them may lack its all-reduce."""
    build = port.port

    def cut(config, ranks):
        model = build(config)
        for path, cell in list(model.cells_and_names()):
            if not isinstance(cell, Attention | FeedForward):
                continue
            if isinstance(cell, Attention):
                cell.heads //= ranks
                cell.widths = tuple(width // ranks for width in cell.widths)
            for name, dense in list(cell.name_cells().items()):
                if not isinstance(dense, nn.Dense):
                    continue
                inputs, outputs, bias = dense.in_channels, dense.out_channels, dense.has_bias
                if name in ("output", "down"):
                    setattr(cell, name, RowParallel(inputs, outputs, ranks, bias))
                    if f"{path}.{name}" == unreduced:
                        getattr(cell, name).all_reduce = ops.Identity()
                else:
                    setattr(cell, name, nn.Dense(inputs, outputs // ranks, has_bias=bias))
        return model

    def weights(state, rank, ranks):
        return {
            name: np.concatenate([np.split(part, ranks)[rank] for part in np.split(whole, 3)])
            if ".qkv." in name
            else whole
            for name, whole in state.items()
        }

    return TensorParallel(cut, weights=weights)


def paths(port, ending):
    return [path for path, _ in Case(port).build_port().cells_and_names() if path.endswith(ending)]


@pytest.mark.parametrize("name", NAMES)
def test_a_port_that_is_cut_rightly_passes(compare, name):
    port = port_named(name)
    result = compare(port, divided(port))
    assert result.passed and len(result.layers) > 10, result


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ending", ["attention.output", "down"])
def test_a_missing_all_reduce_is_found(compare, name, ending):
    port = port_named(name)
    path = paths(port, ending)[-1 if ending == "down" else 0]
    result = compare(port, divided(port, path))
    assert (culprits(result), result.problems) == ([(path, 0, "missing-all-reduce")], []), result


@pytest.mark.parametrize("name", NAMES)
def test_swapped_shards_are_found(compare, name):
    port = port_named(name)
    right, path = divided(port), (paths(port, ".key") or paths(port, ".qkv"))[1]

    def weights(state, rank, ranks):
        other = right.weights(state, 1 - rank, ranks)
        swapped = {
            name: array if ".qkv." in name else np.split(array, ranks)[1 - rank]
            for name, array in other.items()
            if name.startswith(f"{path}.")
        }
        return {**right.weights(state, rank, ranks), **swapped}

    result = compare(port, replace(right, weights=weights))
    assert (culprits(result), result.problems) == ([(path, 0, "wrong-shard")], []), result


def test_a_stage_that_drops_the_mask_is_blamed(compare):
    def stage(config, rank, ranks):
        cell = parallel.stage(config, rank, ranks)
        if rank:
            plain = cell.construct
            cell.construct = lambda x, attention_mask: plain(x, ops.ones_like(attention_mask))
        return cell

    result = compare(parallel.PORT, Pipeline(stage))
    assert [(path, rank) for path, rank, _ in culprits(result)] == [
        ("blocks.2.attention", 1),
        ("blocks.3.attention", 1),
    ]


def test_a_fault_of_one_process_is_not_laid_on_the_ranks(compare):
    def stopped(config):
        model = parallel.Llama(config)
        model.blocks["2"].feed_forward.act = Stopped()
        return model

    class Stopped(nn.Cell):
        def construct(self, x):
            return ops.stop_gradient(ops.silu(x))

    result = compare(replace(parallel.PORT, port=stopped), DataParallel())
    assert [(path, rank) for path, rank, _ in culprits(result)] == [
        ("blocks.2.feed_forward.act", None)
    ]


def test_one_sample_still_shows_a_missing_all_reduce(compare):
    inputs = {"input_ids": np.arange(8)[None], "attention_mask": np.ones((1, 8), np.int64)}
    port = replace(parallel.PORT, inputs=inputs)
    assert compare(port, DataParallel()).passed
    result = compare(port, DataParallel(reducer=lambda parameters: lambda gradients: gradients))
    assert culprits(result) == [("", 0, "missing-all-reduce")]


def test_fresh_norms_pair_by_their_order():
    torch.manual_seed(0)
    config = parallel.PORT.config
    reference, ids = LlamaForCausalLM(config), np.arange(24).reshape(2, 12)

    def doubled(rank, ranks):
        model = parallel.sharded(config, rank, ranks)
        attention = model.blocks["1"].attention.output
        attention.all_reduce = lambda x: ops.AllReduce()(x) * 1.5
        return model

    right, wrong = parity.compare_ranks(
        reference,
        lambda: parallel.Llama(config),
        {"input_ids": ids, "attention_mask": np.ones_like(ids)},
        [
            TensorParallel(lambda rank, ranks: parallel.sharded(config, rank, ranks)),
            TensorParallel(doubled, name="wrong"),
        ],
    )
    assert right.passed and len(right.layers) == 39, right
    assert culprits(wrong) == [("blocks.1.attention.output", 0, "unknown")]
