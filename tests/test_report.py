"""What the report, the summary and `parity report` say. tests/test_page.py opens the page."""

import html
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
from markdown_it import MarkdownIt

import parity
from parity import reproducing
from parity.cli import main
from parity.report.markdown import summary
from parity.report.page import render
from parity.report.run import Check, NotRun, Run
from parity.report.saving import save_reports
from parity.report.sections import Chart, Fault, Section, Series, Table
from parity.report.storage import load_run
from parity.report.views.blocks import chart_data, table_view
from parity.report.views.faults import cards_of, verdict_of
from parity.report.views.outline import Outline
from parity.report.views.tree import branches_of
from parity.result import Bound, ParameterGradient, Unpaired
from tests.reported import HOSTILE, data_of, faulty, hostile, sound
from tests.zoo import encoder

DATA = Path(__file__).parent / "data"
CPU = ("cpu", "float32", "pynative")


def on(result, **changes):
    return replace(result, environment=replace(result.environment, **changes))


def test_the_culprits_come_first_with_cause_fix_source_and_command(tmp_path):
    result = parity.compare(*encoder.build({"gelu": [1]}))
    result.save_html(tmp_path / "new" / "page.html")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["page.html"]
    page = html.unescape((tmp_path / "new" / "page.html").read_text("utf-8"))
    top = page[page.index("<main>") : page.index('id="layers"')]
    (culprit,) = result.culprits
    wanted = ["FAILED", culprit.path, culprit.cause, culprit.fix, f"encoder.py:{culprit.line}"]
    assert [words for words in wanted if words not in top] == []
    assert 'nn.GELU(approximate="gelu" in faults)' in top
    assert "test_report.py::test_the_culprits_come_first" in top


def test_saved_results_make_the_same_page(tmp_path):
    results, page = save_reports(tmp_path, Run([faulty(), sound()]))
    assert render(load_run(results)) == page.read_text("utf-8")


@pytest.mark.parametrize("path", sorted(DATA.glob("results-v*.json")), ids=lambda path: path.stem)
def test_every_format_version_renders(path):
    run = load_run(path)
    culprit = next(culprit for result in run.results for culprit in result.culprits)
    assert f'class="cause">{culprit.cause}<' in render(run)
    assert culprit.cause in summary(run)


def test_a_fault_in_several_dtypes_has_one_card_and_the_overview_a_row_for_each():
    half = on(faulty(), dtype="float16")
    checks = [
        Check.of(each, "encoder", "forward", f"in {n}") for n, each in enumerate((half, faulty()))
    ]
    outline = Outline(Run([faulty(), on(sound(), device="ascend:3"), half], checks=checks))
    cards = cards_of(outline)
    assert [(card.cause, card.command, len(card.seen)) for card in cards] == [
        ("attention-scale", "in 1", 2),
        ("activation", "in 1", 2),
    ]
    assert [(row.subject, row.ran_on, row.cells[0][0].check.status) for row in outline.rows] == [
        ("encoder", "cpu, float32, pynative", "failed"),
        ("encoder", "cpu, float16, pynative", "failed"),
        ("sound", "ascend, float32, pynative", "passed"),
    ]


@pytest.mark.parametrize(
    ("run", "word", "told"),
    [
        (Run(), "NOTHING RAN", []),
        (Run(checks=[Check("a", "fuzz", *CPU, "skipped")]), "NOTHING RAN", []),
        (Run(checks=[Check("a", "fuzz", *CPU, "passed")]), "PASSED", []),
        (Run(checks=[Check("a", "fuzz", *CPU, "crashed", "gw0")]), "FAILED", ["gw0"]),
        (Run(not_run=[NotRun("a", "No file.\nGive one.")]), "FAILED", ["Give one."]),
        (
            Run(
                not_run=[NotRun("a-fuzz (night)", "No file.")],
                checks=[Check("a", "fuzz", *CPU, "failed", result="a-fuzz")],
            ),
            "FAILED",
            [""],
        ),
        (
            Run(
                sections=[Section("fuzz", "a", False, "Bad", [Table("", [], [["x"], ["y"]], [1])])],
                checks=[Check("a", "fuzz", *CPU, "passed")],
            ),
            "FAILED",
            ["y"],
        ),
        (
            Run(
                sections=[Section("optimizer", "a", False, "Bad", [], ", ".join(CPU))],
                checks=[Check("a", "training", *CPU, "failed", "FAILED: Bad\nFix: this")],
            ),
            "FAILED",
            ["Fix: this"],
        ),
    ],
)
def test_every_way_to_fail_is_told_once(run, word, told):
    outline = Outline(run)
    assert verdict_of(outline).word == word
    assert [card.log for card in cards_of(outline)] == told
    assert word in summary(run) and word in render(run)


def test_a_culprit_that_training_finds_again_keeps_its_one_card():
    first = faulty().culprits[0]
    again = Fault(first.path, first.cause, first.evidence, first.fix, 3, first.file, first.line)
    faults = [again, replace(again, cause="optimizer")]
    run = Run(
        [faulty()], sections=[Section("training", "encoder", False, "It parts.", faults=faults)]
    )
    seen = [[entry.check.suite for entry in card.seen] for card in cards_of(Outline(run))]
    assert seen == [["forward", "training"], ["forward"], ["training"]]


def test_the_tree_follows_the_calls_and_places_what_is_unpaired():
    layer = sound().layers[0]
    calls = [
        ("blocks.0.a", 0),
        ("blocks.0", 0),
        ("blocks.0.a", 1),
        ("blocks.0", 1),
        ("z", 0),
        ("", 0),
    ]
    layers = [replace(layer, path=p, call=n, reference_paths=(f"m.{p}",)) for p, n in calls]
    unpaired = [Unpaired("port", "y", "", "", 4), Unpaired("reference", "m.blocks.0.b.c", "", "")]
    culprit = replace(faulty().culprits[0], path="idle.part")
    branches = branches_of(replace(sound(), layers=layers, unpaired=unpaired, culprits=[culprit]))
    assert [(b.path, b.status, b.parent and branches.index(b.parent)) for b in branches] == [
        ("", "agrees", None),
        ("blocks", "container", 0),
        ("blocks.0", "agrees", 1),
        ("blocks.0.a", "agrees", 2),
        ("m.blocks.0.b.c", "reference", 2),
        ("blocks.0", "agrees", 1),
        ("blocks.0.a", "agrees", 5),
        ("y", "unpaired", 0),
        ("z", "agrees", 0),
        ("idle", "container", 0),
        ("idle.part", "culprit", 9),
    ]


def test_gradients_and_emulated_operators_are_shown():
    found = faulty().culprits[0].measurement
    gradients = [
        ParameterGradient("head.weight", ("fc.weight",), "culprit", found, Bound(1e-4)),
        ParameterGradient("table", (), "frozen", None, Bound(1e-4)),
    ]
    result = replace(on(sound(), emulated=["RmsNorm"]), name="a-gradients", gradients=gradients)
    page = render(Run([result]))
    assert "a · gradients" in page and "<td>fc.weight</td><td>culprit</td>" in page
    for text in (page, str(result), summary(Run([result]))):
        assert "not tested on the device: RmsNorm" in text


def test_long_tables_and_curves_keep_what_is_wrong():
    view = table_view(Table("", ["n"], [[str(n)] for n in range(5000)], [4321]))
    assert view.rows[-1] == (True, [("4321", True)]) and len(view.rows) + view.left_out == 5000
    losses = [1.0] * 100_000
    losses[777], losses[55_555] = 9.0, float("nan")
    (series,) = chart_data(Chart("", "", "", [Series("", list(range(100_000)), losses)]))["series"]
    points = dict(zip(series["x"], series["y"], strict=True))
    assert (points[777], points[55_555], len(points) <= 800) == (9, "NaN", True)


def test_texts_stay_text_in_markdown():
    run = hostile()
    run.not_run.extend(NotRun(text, text) for text in ("# a", "- b", "1. [c](d)", "===", "> e\\"))
    tokens = MarkdownIt("commonmark").enable("table").parse(summary(run))
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} <= {"text", "strong_open", "strong_close"}
    texts = [token.content for token in inline]
    assert {HOSTILE, "# a", "- b", "1. [c](d)", "===", "> e\\"} <= set(texts)
    assert not {"html_block", "blockquote_open", "ordered_list_open"} & {t.type for t in tokens}
    assert any(token.type == "fence" and f"```\n{HOSTILE}" in token.content for token in tokens)


def test_a_name_that_is_no_text_does_not_stop_the_page(tmp_path):
    replace(sound(), name="a\udcff").save_html(tmp_path / "page.html")
    assert "a? · forward" in (tmp_path / "page.html").read_text("utf-8")


def test_the_command_merges_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_reports("night/cpu", Run([faulty()]))
    save_reports("night/npu", Run([on(sound(), device="ascend")]))
    sound().save_json("mine.json")
    given = ["night", "mine.json", "night/cpu", "--markdown", "summary.md", "--json", "all.json"]
    assert main(["report", *given]) == 0
    assert len(data_of(Path("reports/index.html").read_text("utf-8"))) == 3
    assert [result.name for result in parity.load_results("all.json")] == [
        "encoder",
        *["sound"] * 2,
    ]
    assert "| sound | ascend, float32, pynative | ✓ |" in Path("summary.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "There is no reports"),
        (["."], "no results.json in or below"),
        ([__file__], "not whole JSON"),
        (["mine.json", "-o", "mine.json"], "already being read"),
        (["mine.json", "-o", "mine.json/page.html"], "Cannot write the report"),
    ],
)
def test_misuse_of_the_command(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_bytes((DATA / "results-v1.json").read_bytes())
    assert main(["report", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.json"]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["my port.py", "--size", "2"], ["python", "my port.py", "--size", "2"]),
        (
            ["a.py", "--hf-token", "x", "--api_key=y"],
            ["python", "a.py", "--hf-token", "...", "--api_key=..."],
        ),
        (["-c"], []),
        (["/site/ipykernel_launcher.py", "-f", "kernel.json"], []),
    ],
)
def test_a_script_s_command_is_kept_without_its_secrets(monkeypatch, argv, words):
    script = ModuleType("__main__")
    if not argv[0].startswith("/site"):  # IPython puts the notebook's names there
        script.__file__ = argv[0]
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setitem(sys.modules, "__main__", script)
    assert shlex.split(reproducing.this_process()) == words
