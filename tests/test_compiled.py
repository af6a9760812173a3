"""A compiled port is compared inside its graphs, and a fault of compilation is traced."""

import os
from collections import namedtuple

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from mindspore.graph import jit_trace
from mindspore.graph.jit_context import jit_context
from torch import nn as tnn

import parity
from parity.harness.cases import Case, Settings
from parity_models import llama
from tests.zoo import caching, culprits
from tests.zoo.quick import X, dense, mlp, module

Parts = namedtuple("Parts", "value total")


class Centre(nn.Cell):
    """Each fault is the same as the right code in PyNative."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def construct(self, x, *, gain=None):
        total = x.sum(-1, keepdims=True)
        if self.fault == "power":
            return x - total * x.shape[-1] ** -1
        if self.fault == "subtle":
            return x - total / x.shape[-1] * ((1 - 0.9999) * 10000)
        if self.fault == "view":
            y = x * 1
            y.view(-1)[:] = (x - total / x.shape[-1]).reshape(-1)
            return y
        return x - total / x.shape[-1]


class Stage(nn.Cell):
    def __init__(self, linear, fault=None):
        super().__init__()
        self.dense, self.centre, self.act = dense(linear), Centre(fault), nn.ReLU()
        self.aliased = fault == "alias"

    def construct(self, x, flags):
        skip = h = self.dense(x)
        if self.aliased:
            h += self.act(h)
        else:
            h = h + self.act(h)
        return {"out": self.centre(self.act(h - 1), gain=flags) + skip, "more": [None, h.sum()]}


class Interpreted(Stage):
    """The net ends in a named tuple, which the compiler leaves to the interpreter."""


class Totals(nn.Cell):
    def construct(self, x):
        return Parts(x, x.sum())


class Net(nn.Cell):
    def __init__(self, reference, faults, kind=Stage):
        super().__init__()
        pairs = zip(reference.linears, faults, strict=True)
        self.stages = nn.CellList([kind(linear, fault) for linear, fault in pairs])
        self.totals = Totals() if kind is Interpreted else None

    def construct(self, x):
        for stage in self.stages:
            x = stage(x, flags=x > 0)["out"]
        return x if self.totals is None else self.totals(x).value


def forward(self, x):
    for linear in self.linears:
        skip = linear(x)
        h = self.act(skip + self.act(skip) - 1)
        x = h - h.mean(-1, keepdim=True) + skip
    return x


def build(*faults, kind=Stage):
    reference = module(
        forward, linears=tnn.ModuleList(tnn.Linear(16, 16) for _ in faults), act=tnn.ReLU()
    )
    return reference, Net(reference, faults, kind), (X,)


def jitted(mode="ast"):
    class Jitted(Stage):
        @ms.jit(capture_mode=mode)
        def construct(self, x, flags):
            return Stage.construct(self, x, flags)

    return Jitted


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


def test_a_right_port_is_measured_in_its_graph_and_left_as_it_was(capfd):
    reference, port, inputs = build(None, None)
    eager = parity.compare(reference, port, inputs)
    before = [set(vars(cell)) for _, cell in port.cells_and_names()]
    result = parity.compare(reference, port, inputs, mode="graph")
    assert (result.passed, result.environment.mode, result.notes) == (True, "graph", [])
    assert [(a.path, a.call) for a in result.layers] == [(b.path, b.call) for b in eager.layers]
    assert all(layer.own and layer.accumulated for layer in result.layers)
    assert [set(vars(cell)) for _, cell in port.cells_and_names()] == before
    assert (ms.get_context("mode"), port.compile_cache) == (ms.PYNATIVE_MODE, set())
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("faults", "paths"),
    [
        ((None, "power"), ["stages.1.centre"]),
        (("alias", None), ["stages.0"]),
        (("view", "alias"), ["stages.0.centre", "stages.1"]),
    ],
)
def test_a_port_that_is_wrong_only_when_compiled(faults, paths):
    models = build(*faults)
    assert parity.compare(*models).passed
    result = parity.compare(*models, mode="GRAPH_MODE")
    assert (culprits(result), {c.cause for c in result.culprits}) == (paths, {"compilation"})
    assert all(layer.path in paths for layer in result.layers if layer.status == "culprit")
    assert result.culprits[0].file == __file__


def test_a_fault_that_the_final_outputs_hide():
    result = parity.compare(*build(None, "subtle"), mode="graph")
    assert all(output.passed for output in result.outputs)
    assert culprits(result) == ["stages.1.centre"]


def test_a_fault_of_both_modes_beside_one_of_compilation():
    reference, port, inputs = build(None, "power")
    port.stages[0].dense.bias.set_data(ops.zeros(16))
    result = parity.compare(reference, port, inputs, mode="graph")
    causes = [(culprit.path, culprit.cause) for culprit in result.culprits]
    assert causes == [("stages.0.dense", "weight-not-loaded"), ("stages.1.centre", "compilation")]


@pytest.mark.parametrize(
    ("mode", "fault", "path"), [("ast", "power", "stages.1.centre"), ("trace", "view", "stages.1")]
)
def test_jit_on_only_some_cells(mode, fault, path):
    kind = jitted(mode)
    right = parity.compare(*build(None, None, kind=kind))
    assert (right.passed, right.environment.mode) == (True, "jit")
    assert ("no tap reaches" in str(right)) == (mode == "trace")
    assert culprits(parity.compare(*build(None, fault, kind=kind))) == [path]


def traced(body):
    class Traced(nn.Cell):
        def __init__(self, linear):
            super().__init__()
            self.dense = dense(linear)

        @ms.jit(capture_mode="trace")
        def construct(self, x):
            return body(self, x)

    reference = module(lambda self, x: self.linear(x), linear=tnn.Linear(16, 16))
    return reference, Traced(reference.linear), (X,)


def test_trace_mode_works_under_a_caller_that_has_no_source():
    scope = {"parity": parity, "given": traced(lambda self, x: self.dense(x))}
    assert eval("parity.compare(*given)", scope).passed


def test_a_trace_that_raises_is_closed():
    def body(self, x):
        assert not jit_context()
        return self.dense(x)

    with pytest.raises(parity.ModelError, match="AssertionError"):
        parity.compare(*traced(body))
    assert not jit_context()
    assert parity.compare(*traced(lambda self, x: self.dense(x))).passed


def test_a_trace_that_keeps_its_first_input_fails_and_is_dropped():
    reference, port, inputs = traced(lambda self, x: self.dense(Tensor(x.asnumpy()) + 0 * x))
    traces = set(jit_trace._trace_compile_cache)
    for _ in range(2):
        assert not parity.compare(reference, port, inputs).passed
        assert jit_trace._trace_compile_cache == traces


def test_a_whole_graph_jit_with_a_cell_that_writes_its_argument():
    class Writing(nn.Cell):
        def construct(self, held, x):
            held.append(x * 2)

    class Holding(nn.Cell):
        def __init__(self, linear):
            super().__init__()
            self.writing, self.dense = Writing(), dense(linear)

        def construct(self, x):
            held = []
            self.writing(held, x)
            return self.last(held[0])

        @ms.jit(fullgraph=True)
        def last(self, x):
            return self.dense(x)

    linear = tnn.Linear(16, 16)
    reference = module(lambda self, x: self.linear(x * 2), linear=linear)
    result = parity.compare(reference, Holding(linear), (X,))
    assert (result.passed, result.environment.mode, result.notes) == (True, "jit", [])


@ms.jit
def mean_by_power(x):
    return x.sum(-1, keepdims=True) * x.shape[-1] ** -1


def test_jit_on_a_plain_function():
    reference, port, inputs = build(None, None)
    calling = {"construct": lambda self, x, gain: x - mean_by_power(x)}
    port.stages[0].centre.__class__ = type("Calling", (Centre,), calling)
    result = parity.compare(reference, port, inputs)
    assert (result.environment.mode, culprits(result)) == ("jit", ["stages.0.centre"])


def test_a_graph_that_was_compiled_before_an_attribute_changed():
    reference, port, inputs = build(None, "power", kind=jitted())
    stale = port(Tensor(X)).asnumpy()
    port.stages[1].centre.fault = None
    result = parity.compare(reference, port, inputs)
    assert culprits(result) == ["stages.1"]
    assert "compiled before a weight or attribute changed" in str(result)
    assert np.array_equal(port(Tensor(X)).asnumpy(), stale)


@ms.constexpr(check=False)
def known(value):
    return value is not None and os.environ.get("MS_JIT") != "0"


class Doubling(nn.Cell):
    def construct(self, x, one):
        return x * (2.0 if known(1) and ops.isconstant(one) else 1.0)


class Folding(nn.Cell):
    """Its part goes wrong where the compiler can fold a constant, which a tap prevents."""

    def __init__(self):
        super().__init__()
        self.part = Doubling()

    def construct(self, x):
        return self.part(x, Tensor([1.0]))


def test_a_fault_that_taps_would_hide():
    reference, port = mlp()
    port.append(Folding())
    result = parity.compare(reference, port, (X,), mode="graph")
    assert culprits(result) == ["3"]
    assert "the compiler fuses it wrongly" in str(result)


class Twice(nn.Cell):
    def construct(self, x):
        return x * (2.0 if known(1) else 1.0)


def test_a_cell_that_is_right_only_when_compiled():
    linear = tnn.Linear(16, 16)
    reference = module(lambda self, x: self.linear(x + x), linear=linear)
    port = nn.SequentialCell(Twice(), dense(linear))
    result = parity.compare(reference, port, (X,), mode="graph")
    assert result.passed, result
    assert "Uncompiled, the port differs" in str(result)


@pytest.mark.parametrize(
    ("fault", "paths"), [(None, []), ("subtle", ["stages.0.centre"]), ("alias", ["stages.0"])]
)
def test_a_graph_with_interpreted_statements(fault, paths):
    result = parity.compare(*build(fault, None, kind=Interpreted), mode="graph")
    assert (result.passed, culprits(result)) == (not paths, paths)
    assert not result.notes


class Storing(nn.Cell):
    def __init__(self, reference):
        super().__init__()
        self.first, self.second = dense(reference[0]), dense(reference[1])
        self.store = ms.Parameter(ops.zeros(X.shape), name="store", requires_grad=False)

    def construct(self, x):
        ops.assign(self.store, self.first(x))
        return self.second(self.store[:, :7])


def test_a_right_graph_that_no_tap_leaves_alone():
    reference = tnn.Sequential(tnn.Linear(16, 16), tnn.Linear(16, 16))
    result = parity.compare(reference, Storing(reference), (X,), mode="graph")
    assert result.passed, result
    assert "only the final outputs compiled" in str(result)


class Uncompilable(Centre):
    def construct(self, x, gain):
        return (x - x.mean(-1, True)).reshape(3, 7, 8 + int(128 * x.shape[2] ** -1))


def test_a_port_that_does_not_compile():
    reference, port, inputs = build(None)
    port.stages[0].centre = Uncompilable()
    with pytest.raises(parity.ModelError, match=r"(?s)be compiled.*test_compiled.py:\d+") as caught:
        parity.compare(reference, port, inputs, mode="graph")
    assert caught.value.path == "stages.0.centre"
    assert ms.get_context("mode") == ms.PYNATIVE_MODE


def test_an_unknown_mode():
    with pytest.raises(parity.UsageError, match="Use 'pynative' or 'graph'"):
        parity.compare(*build(None), mode="eager")


def test_a_step_that_is_wrong_only_when_compiled():
    result = parity.compare_generation(*caching.build(integer_power=[1]), mode="graph")
    assert [(c.path, c.cause, c.step) for c in result.culprits] == [
        ("trunk.storeys.1.mixer", "compilation", 1)
    ]


@pytest.mark.slow
def test_a_bundled_decoder_passes_both_suites_compiled():
    with Case(llama.PORT).built(Settings.parse("cpu", "cpu", (), "graph")) as built:
        forward, decoded = built.compare(), built.compare_generation()
    assert forward.passed, str(forward)
    assert (forward.environment.mode, len(forward.layers)) == ("graph", 36)
    assert decoded.passed, decoded
    assert [step.number for step in decoded.generation.steps if step.way == "compiled"] == [0, 1, 2]
