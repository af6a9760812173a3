"""Baselines, regressions and the history, on real results and on made-up figures."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from mindspore import nn
from torch import nn as tnn

import parity
from parity.attention.cases import AttentionCase
from parity.cli import main
from parity.nightly import history, reporting, snapshots, storage
from parity.nightly.baselines import accept, matches, place_of, read_baselines
from parity.nightly.ledger import Entry, Ledger, Timed
from parity.nightly.records import Errors, Night, Observation, Observed, Platform, Snapshot
from parity.nightly.regressions import judge
from parity.report.sections import Chart
from tests.zoo import copy
from tests.zoo.quick import X, cell, dense, mlp, module

HERE = Platform("EPYC, 2 cores", {"parity": "1", "mindspore": "2.10.0", "torch": "2.13.0"})
UPGRADED = replace(HERE, versions={**HERE.versions, "mindspore": "2.11.0"})
XEON = replace(HERE, hardware="Xeon, 4 cores")
BLANK = Snapshot("", "", "cpu", "float32", "pynative", "smoke", [], HERE)
LAYERS = {
    "dense": (0.0, 0.0),
    "norm": (1.6e-7, 1.6e-7),
    "act": (2e-9, 3e-7),
    "attention": (5e-7, 6e-7),
    "down": (5e-7, 7e-7),
    "up": (5e-7, 7e-7),
    "(output) loss": (None, 6e-8),
}


def seen(case="bert", layers=LAYERS, suites=("forward",), on=HERE, unpaired=0, **more):
    tests = [f"{suite}::test[{case}]" for suite in suites]
    results = {case: Errors("float32", unpaired, layers)} if "forward" in suites else {}
    snapshot = replace(BLANK, case=case, port=case, platform=on, tests=tests, results=results)
    return Observation(snapshot, **more)


def night(*observations, selection=(), complete=True, stage="smoke", on=HERE, ports=None):
    found = [
        replace(each, snapshot=replace(each.snapshot, selection=list(selection)))
        for each in observations
    ]
    ports = [each.snapshot.port for each in found if each.snapshot.port] if ports is None else ports
    return Night("today", "cpu", on, ports, [Observed(stage, list(selection), complete, found)])


@pytest.fixture
def against(tmp_path):
    """The regressions and the notes of a night, once others have been accepted."""

    def run(now, *accepted):
        for each in accepted:
            list(accept(each, tmp_path))
        verdicts = [judge(match) for match in matches(now, read_baselines(tmp_path))]
        found = [finding for verdict in verdicts for finding in verdict.findings]
        return tuple([f.text for f in found if f.is_regression == kind] for kind in (True, False))

    return run


def observed(result):
    ledger = Ledger([Entry("id", "forward::test[mine]", "mine", "mine", "passed")], finished=True)
    return night(*snapshots.of_suites(BLANK, ledger, [result]))


def test_a_real_error_that_grows_tenfold_within_its_limit(against):
    reference = module(
        lambda s, x: s.last(s.norm(s.first(x))),
        first=tnn.Linear(16, 64),
        norm=tnn.LayerNorm(64),
        last=tnn.Linear(64, 16),
    )

    def compared(gain):
        class Norm(nn.LayerNorm):
            def construct(self, x):
                return super().construct(x) * gain

        scaled = copy(Norm((64,), epsilon=1e-5), reference.norm)
        parts = {"first": dense(reference.first), "norm": scaled, "last": dense(reference.last)}
        port = cell(lambda s, x: s.last(s.norm(s.first(x))), **parts)
        result = parity.compare(reference, port, (X,), name="mine")
        assert result.passed
        return result

    before = compared(1.0)
    assert against(observed(compared(1.0)), observed(before)) == ([], [])
    error = next(layer.own.error for layer in before.layers if layer.path == "norm")
    (text,), _ = against(observed(compared(1 + 10 * error)))
    assert text.startswith("In mine, the own error of norm")


def test_a_failed_result_is_no_observation_and_results_go_to_the_longest_case():
    good, bad = (parity.compare(*mlp(approximate=wrong), (X,)) for wrong in (False, True))
    ledger = Ledger([Entry(n, f"t[{n}]", n, n, "passed") for n in ("gpt", "gpt-lm")])
    results = [replace(good, name="gpt-lm-gradients"), replace(bad, name="gpt")]
    found = snapshots.of_suites(BLANK, ledger, results)
    assert [list(each.snapshot.results) for each in found] == [[], ["gpt-lm-gradients"]]


@pytest.mark.parametrize(
    ("change", "on", "raised"),
    [
        ({"norm": (1.6e-6, 1.6e-6), "up": (5e-7, 9e-6)}, HERE, "own error of norm grew 10-fold"),
        ({"norm": (1.6e-6, 1.6e-6)}, UPGRADED, "own error of norm grew 10-fold"),
        ({"dense": (5e-6, 5e-6)}, HERE, "own error of dense grew from 0 to 5.0e-06"),
        ({"down": (5e-7, 8e-6), "up": (5e-7, 8e-6)}, HERE, "accumulated error of down grew 11"),
        ({"norm": (9e-7, 9e-7)}, HERE, "own error of norm grew 6-fold"),
        ({"norm": (9e-7, 9e-7)}, XEON, None),
        ({"dense": (9e-7, 9e-7)}, HERE, None),
        ({"act": (2e-7, 3e-7)}, HERE, None),
        ({"attention": (1.5e-6, 2e-6)}, HERE, None),
        ({"(output) loss": (None, 7e-7)}, HERE, None),
        ({"attention": (0.0, None)}, HERE, None),
    ],
)
def test_growth_is_told_from_luck_in_rounding(against, change, on, raised):
    found, _ = against(night(seen(layers={**LAYERS, **change}, on=on)), night(seen()))
    assert [raised in text for text in found] == [True] * bool(raised)


def test_what_changed_is_named(tmp_path):
    list(accept(night(seen()), tmp_path))

    def told(on):
        now = night(seen(layers={**LAYERS, "norm": (3e-6, 3e-6)}, on=on), seen("new"))
        verdicts = [judge(match) for match in matches(now, read_baselines(tmp_path))]
        section = reporting.baselines_section(verdicts, "parity accept")
        assert not section.passed
        return "\n".join(reporting.lines(section))

    assert "against 1 baseline. Changed since: mindspore 2.10.0 -> 2.11.0.\n" in told(UPGRADED)
    assert "of bert (smoke): mindspore 2.10.0 -> 2.11.0." in told(UPGRADED)
    assert "hardware EPYC, 2 cores -> Xeon, 4 cores" in told(XEON)
    assert "Neither the versions nor the hardware changed" in told(HERE)
    assert "No baseline yet: new (smoke)." in told(HERE)


BOTH = ("forward", "weights")
FEWER = {name: pair for name, pair in LAYERS.items() if name != "up"}
RENAMED = {**FEWER, "widen": LAYERS["up"]}
SKIPPED = {"weights::test[bert]": "No mapping."}


@pytest.mark.parametrize(
    ("now", "raised"),
    [
        (night(seen(suites=BOTH)), "No longer run: forward::test[t5]."),
        (night(seen(suites=BOTH), selection=["bert"]), None),
        (night(seen(), selection=["bert"]), "No longer run: weights::test[bert]."),
        (night(selection=["bert"], ports=["bert"]), "No longer run: forward::test[bert], weights"),
        (night(seen(), complete=False), None),
        (night(seen(failed=True), seen("t5")), None),
        (night(seen(skipped=SKIPPED), complete=False), "Now skipped: weights::test[bert]. No map"),
        (night(seen(layers=FEWER), complete=False), "no longer compared: up."),
        (night(seen(layers=RENAMED, unpaired=1), complete=False), "no longer compared: up."),
        (night(seen(layers=RENAMED), complete=False), None),
        (night(stage="graph"), None),
        (replace(night(), device="ascend"), None),
    ],
)
def test_lost_coverage_is_told_from_a_selection(against, now, raised):
    found, _ = against(now, night(seen(suites=BOTH), seen("t5")))
    assert [raised in text for text in found] == [True] * bool(raised)


def test_accepting_keeps_what_was_not_run_and_drops_what_is_gone(tmp_path):
    def accepted(now):
        return [(what, path.parent.name) for what, path in accept(now, tmp_path)]

    first = night(seen(suites=BOTH), seen("t5"))
    assert accepted(first) == [("added", "bert"), ("added", "t5")]
    assert accepted(first) == [("unchanged", "bert"), ("unchanged", "t5")]
    assert accepted(night(seen(suites=(), failed=True), selection=["b"])) == [("unchanged", "bert")]
    assert accepted(night(seen(layers=FEWER), complete=False)) == [("changed", "bert")]
    bert = read_baselines(tmp_path)[Path("bert/cpu-float32-pynative.json")]
    assert (len(bert.tests), bert.results["bert"].layers) == (2, FEWER)
    assert accepted(night(seen(suites=BOTH))) == [("changed", "bert"), ("removed", "t5")]
    assert [path.name for path in tmp_path.iterdir()] == ["bert"]


def test_a_file_has_a_line_for_each_layer_and_any_name_stays_in_the_folder(tmp_path):
    names = ["../../etc", "bert[org/Model]", "BERT[org/model]", "_device", "模型", "a\n[\n 1\n]"]
    list(accept(night(*map(seen, names)), tmp_path))
    found = read_baselines(tmp_path)
    assert sorted(baseline.case for baseline in found.values()) == sorted(names)
    assert len({str(place).lower() for place in found}) == len(names)
    lines = storage.text_of(seen().snapshot).splitlines()
    assert '    "norm": [1.6e-07, 1.6e-07],' in lines


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (lambda text: text[:200], "is not whole JSON"),
        (lambda text: "<<<<<<< HEAD\n" + text, "is not whole JSON"),
        (lambda text: "[]", "is not a baseline"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade parity"),
        (lambda text: text.replace("1.6e-07,", '"small",'), "damaged at results.bert.layers.norm"),
        (lambda text: text.replace('"cpu"', '"gpu"'), "belongs at bert/gpu-float32"),
    ],
)
def test_an_edited_file(tmp_path, edit, message):
    ((_, path),) = accept(night(seen()), tmp_path)
    path.write_bytes(edit(path.read_text()).encode())
    if message:
        with pytest.raises(parity.UsageError, match=message):
            read_baselines(tmp_path)
    else:
        assert list(read_baselines(tmp_path).values()) == [seen().snapshot]


def timed(*ratios, others=0.0, sdpa=0.01, on=HERE, kernel="mine", terms=("length=8",)):
    """A night with one pass for each ratio. ``others`` may be a list, for each pass."""
    shares = others if isinstance(others, list) else [others] * len(ratios)
    passes = [
        Ledger(
            [
                Entry(name, name, status="passed", timed=Timed(name, AttentionCase(8), time, share))
                for name, time in (("torch-sdpa", sdpa), (kernel, sdpa * ratio))
            ]
        )
        for ratio, share in zip(ratios, shares, strict=True)
    ]
    found = snapshots.of_timings(replace(BLANK, stage="attention", platform=on), passes)
    return night(*found, stage="attention", selection=terms, on=on)


@pytest.mark.parametrize(
    ("now", "raised", "noted"),
    [
        (timed(5.8, 6.1, 6.3), "takes 6.1 times torch SDPA's time (61 ms against 10)", None),
        (timed(6, 6, 6, others=0.6, sdpa=1e-4), "takes 6 times", None),
        (timed(6, 0.2, 0.2, 0.2, 6, others=[0, 0.6, 0.6, 0.6, 0]), "takes 6 times", None),
        (timed(3, 3, 3, sdpa=0.03), None, None),
        (timed(4, 4.1, 4.2), None, None),
        (timed(3, 9, 3.1), None, None),
        (timed(3, 3.1, 3.2, 5, 6, 7, 8), None, "within the noise"),
        (timed(6, 6, 6, others=0.6), None, "the machine was busy in this run"),
        (timed(6, 6, 6, on=XEON), None, None),
        (timed(3, 3, 3, kernel="other"), "No longer timed in float32: mine prefill", None),
        (timed(3, 3, 3, kernel="other", terms=["kernel=other"]), None, None),
    ],
)
def test_a_slowdown_is_told_from_noise(against, now, raised, noted):
    found, notes = against(now, timed(2.8, 3, 3.4))
    assert [raised in text for text in found] == [True] * bool(raised)
    assert [noted in text for text in notes] == [True] * bool(noted)


def test_a_busy_machine_makes_no_baseline_to_fail_on_and_spoils_no_calm_one(against):
    busy = timed(0.2, 0.2, 0.2, others=0.9)
    found, (note,) = against(timed(3, 3, 3), busy)
    assert not found and "busy when the baseline was taken" in note
    assert len(against(timed(6, 6, 6), timed(3, 3, 3), busy)[0]) == 1


def digest(on=HERE, device="cpu", error=7e-7, passed=True):
    now = replace(night(seen(layers={"up": (5e-7, error)}), on=on), device=device)
    return history.digest_of(now, [judge(match) for match in matches(now, {})], passed)


def test_the_trend_marks_upgrades_and_the_history_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_NIGHTS", 3)
    path = tmp_path / "history.json"
    assert "first run on gpu" in history.extend(path, digest(device="gpu")).headline
    for each in (digest(error=1e-7), digest(), digest()):
        history.extend(path, each)
    trend = history.extend(path, digest(UPGRADED, error=7e-6, passed=False))
    assert trend.passed and trend.headline == "2 of the last 3 runs on cpu passed."
    errors = next(b for b in trend.blocks if isinstance(b, Chart) and "smoke" in b.title)
    assert (errors.series[0].y, errors.marks) == ([7e-7, 7e-7, 7e-6], [(3, "mindspore")])
    assert trend.blocks[-1].rows[0][2:] == ["FAILED", "0", "mindspore 2.10.0 -> 2.11.0"]
    assert [each["device"] for each in json.loads(path.read_text())["nights"]].count("gpu") == 1


def test_a_damaged_history_is_set_aside(tmp_path):
    path = tmp_path / "history.json"
    path.write_text("{")
    assert "is not whole JSON" in history.extend(path, digest()).blocks[0].text
    assert path.with_suffix(".unreadable").read_text() == "{"
    assert "2 of the last 2" in history.extend(path, digest()).headline


def test_the_accept_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["accept"]) == 2
    assert "Run `parity nightly` first" in capsys.readouterr().err
    saved = Path("artifact/nightly/night.json")
    storage.save(saved, night(seen(suites=(), failed=True)), "it")
    assert main(["accept", "--reports=artifact"]) == 2
    storage.save(saved, night(seen(), seen("t5", suites=(), failed=True)), "it")
    assert main(["accept", "--reports=artifact"]) == 0
    assert "t5 (smoke) had a failure" in capsys.readouterr().out
    assert list(read_baselines(Path("fixtures/baselines"))) == [place_of(seen().snapshot)]


def test_the_bundled_baselines_cover_every_bundled_port():
    from parity.harness.registry import installed, is_bundled

    found = read_baselines(Path(__file__).parents[1] / "fixtures" / "baselines").values()
    covered = {each.port for each in found if each.stage == "smoke" and each.results}
    assert covered == {name for name, place in installed().items() if is_bundled(place)}
