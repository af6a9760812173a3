"""Loss logs, as people save them."""

import json

import numpy as np
import pytest

import parity
from parity.cli import main
from parity.training.log_files import read_log

STEPS = np.arange(1, 61)
LOSSES = (4 * np.exp(-STEPS / 25) + 0.01 * np.sin(STEPS * 2.0)).round(6)


def table(losses, validation=None):
    checks = dict(zip(STEPS[9::10], [] if validation is None else validation, strict=False))
    rows = (
        f"{step},{(step - 1) // 20},{loss},{checks.get(step, '')}\n"
        for step, loss in zip(STEPS, losses, strict=False)
    )
    return "step,epoch,loss,val_loss\n" + "".join(rows)


@pytest.fixture
def judge(tmp_path):
    def run(ours, theirs=None, **options):
        paths = tmp_path / "torch.log", tmp_path / "port.log"
        for path, text in zip(paths, (theirs or table(LOSSES), ours), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return parity.compare_loss_logs(*paths, **options)

    return run


def lines(form, head=""):
    return head + "".join(
        form(int(s), float(loss)) + "\n" for s, loss in zip(STEPS, LOSSES, strict=True)
    )


FORMS = {
    "spreadsheet": "\ufeffRun 7;\r\n;\r\nStep;Train Loss\r\n"
    + lines(lambda s, x: f"{s};{x}\r".replace(".", ",")),
    "tabs, no steps": lines(lambda s, x: f"a\t{x}", "name\tLOSS\n"),
    "from zero": lines(lambda s, x: f"{s - 1},{x}", "iteration,loss\n"),
    "steps in each epoch": lines(
        lambda s, x: f"{(s - 1) // 20},{(s - 1) % 20},{x}", "epoch,step,loss\n"
    ),
    "tensorboard": lines(lambda s, x: f"1.7e9,{s},{x}", "Wall time,Step,Value\n"),
    "json lines": lines(lambda s, x: json.dumps({"global_step": s, "train": {"loss": x}}))
    + '{"glo',
    "trainer state": json.dumps(
        {
            "log_history": [
                *(
                    {"step": int(s), "loss": x, "epoch": s / 20}
                    for s, x in zip(STEPS, LOSSES, strict=True)
                ),
                {"step": 60, "train_loss": 1.5},
            ]
        },
        indent=2,
    ),
    "loss monitor": lines(
        lambda s, x: f"epoch: {(s + 19) // 20} step: {(s - 1) % 20 + 1}, loss is {x}"
    ),
    "restarted": "step,loss\n1,9\n2,9\n" + lines(lambda s, x: f"{s},tensor({x})", "step,loss\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_curve(judge, form):
    result = judge(FORMS[form])
    assert result.passed and result.summary.startswith("60 steps"), result
    assert result.summary.endswith("largest gap 0.0e+00")


@pytest.mark.parametrize(
    ("losses", "cause", "parted", "words"),
    [
        (LOSSES + 0.004 * (STEPS >= 3), "unknown", 3, "first 5 steps"),
        (LOSSES + 0.01 * np.maximum(STEPS - 9, 0), "unknown", 10, "first epoch"),
        (LOSSES + 0.04 * (-1.0) ** STEPS * (STEPS > 30), "unknown", 31, "swings"),
        (LOSSES + 0.004 * np.maximum(STEPS - 25, 0), "unknown", 26, "keeps growing"),
        (np.where(STEPS < 41, LOSSES, np.nan), "non-finite", 41, "nan"),
        (LOSSES * 8, "loss-factor", 1, "8 times"),
        (LOSSES[1:], "log-offset", 1, "one entry earlier"),
    ],
)
def test_curves_that_part(judge, losses, cause, parted, words):
    result = judge(table(losses))
    assert ([c.cause for c in result.culprits], result.parted_at) == ([cause], parted)
    assert words in str(result)


def test_nan_that_was_written_as_nothing(judge):
    result = judge(table([*LOSSES[:40], *[""] * 20]))
    assert ([c.cause for c in result.culprits], result.parted_at) == (["non-finite"], 41)
    assert judge(table([loss if step % 10 == 0 else "" for step, loss in enumerate(LOSSES)])).passed


def test_drift_within_the_limits_passes(judge):
    assert judge(table(LOSSES + 1e-5 * 1.13**STEPS)).passed


def test_the_validation_gap_may_stay_but_not_grow(judge):
    theirs = table(LOSSES, np.ones(6))
    assert judge(table(LOSSES, np.ones(6) + 0.03), theirs).passed
    assert "validation gap keeps growing" in str(
        judge(table(LOSSES, 1 + np.arange(6) * 0.01), theirs)
    )


def test_rounding_in_a_log_is_no_gap(judge):
    assert judge(table(LOSSES.round(2))).passed


def test_the_first_epoch_is_read_or_given(judge, tmp_path):
    ours = table(LOSSES + 0.06 * np.sin((STEPS - 20).clip(0, 14) * np.pi / 14))
    assert judge(ours).passed and read_log(tmp_path / "port.log").epoch == 20
    assert not judge(ours, steps_per_epoch=40).passed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("step,cost\n1,2\n", "columns are step, cost"),
        ("step,loss\n", "no column|no loss"),
        ("step,loss\n1,high\n", "line 2: loss is 'high'"),
        ("step,loss\n1,2,5\n", "3 cells under 2"),
        ("step;loss\n1;2,500\n", "thousands or a decimal"),
        ("step,loss\n700,1.0\n", "no step in common"),
        ('{"loss": 1}\n{oops\n{"loss": 2}\n', "line 2 is not JSON"),
        ("step,loss\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_log_is_told(judge, text, words):
    with pytest.raises(parity.UsageError, match=words):
        judge(text)


@pytest.mark.parametrize(
    "rows", ["999;0,5\n1.000;2,125", "999;0.5\n1,000;2.125", "999.000;.5\n1000.000;2.125"]
)
def test_digits_are_grouped_as_the_rest_of_their_column_shows(rows, tmp_path):
    (tmp_path / "log.csv").write_text(f"step;loss\n{rows}\n")
    assert read_log(tmp_path / "log.csv").curve.losses == {999: 0.5, 1000: 2.125}


def test_a_result_saves_its_report(judge, tmp_path):
    judge(table(LOSSES * 8)).save(tmp_path / "report")
    assert "loss-factor" in (tmp_path / "report" / "index.html").read_text("utf-8")


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, losses in (("a.csv", LOSSES), ("b.csv", LOSSES + 0.02)):
        (tmp_path / name).write_text(table(losses))
    assert main(["losses", "a.csv", "b.csv"]) == 1
    assert "the runs part at step 1" in capsys.readouterr().out
    assert main(["losses", "a.csv", "b.csv", "--early-steps", "0"]) == 0
    assert main(["losses", "a.csv", "absent.csv"]) == 2
    assert (tmp_path / "reports" / "index.html").exists()


def test_a_log_that_ends_early_fails_unless_that_is_meant(judge):
    short = table(LOSSES[:3])
    for result in (judge(short), judge(table(LOSSES), short), judge(short, steps=4)):
        assert [(c.cause, c.step) for c in result.culprits] == [("log-ends", 4)]
    assert judge(short, steps=3).passed
    assert judge(table([*LOSSES[:30], *LOSSES[30:] + 1]), steps=30).passed
    assert judge("step,loss\n" + "".join(f"{s},{LOSSES[s - 1]}\n" for s in (25, 50))).passed


def test_no_nan_hides_a_gap(judge):
    sparse = "step,loss\n" + "".join(f"{s},{LOSSES[s - 1]}\n" for s in (25, 50))
    (culprit,) = judge(table(np.where(STEPS < 55, LOSSES, np.nan)), sparse).culprits
    assert (culprit.cause, culprit.step) == ("non-finite", 55)
    checks = table(LOSSES, [1, 1, 1, np.nan, 1, 1]), table(LOSSES, np.ones(6))
    assert "not finite at step 40" in str(judge(*checks))
    gappy = np.where(STEPS == 58, np.nan, LOSSES)
    assert not judge(table(gappy + 0.004 * np.maximum(STEPS - 25, 0)), table(gappy)).passed


def test_logs_that_leave_almost_nothing_to_judge_are_refused(judge):
    dead = table(np.where(STEPS < 3, LOSSES, np.nan))
    with pytest.raises(parity.UsageError, match="no finite loss after step 2"):
        judge(dead, dead)
    with pytest.raises(parity.UsageError, match="no step in common after step 1"):
        judge("step,loss\n1,4\n10,9\n20,9\n", "step,loss\n1,4\n11,2\n21,1\n")
