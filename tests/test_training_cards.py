"""Training faults in the report."""

from dataclasses import replace

import pytest
from mindspore import nn

import parity
from parity.report.markdown import summary
from parity.report.page import render
from parity.report.run import Check, Run, platform
from parity.report.storage import load_run
from parity.report.views.faults import cards_of
from parity.report.views.outline import Outline
from parity.report.words import clipped
from tests.catalogue.training import SGD, normalised

CPU = "cpu", "float32", "pynative"


def failed(check, *paths, notes=()):
    culprits = [parity.TrainingCulprit(p, "scale", f"<{check}> is off.", "Mend.", 3) for p in paths]
    return parity.TrainingResult(check, "mine", f"its {check}", culprits, notes=list(notes))


@pytest.mark.parametrize("error", ["", "The port raised."])
def test_each_fault_of_a_test_has_one_card_with_that_test_s_command(error):
    results = failed("data", "image", notes=["long " * 20] * 60), failed("training", "a.0", "a.1")
    message = clipped("\n".join([*map(str, results), error]))
    run = Run(
        sections=[replace(result.section, ran_on=platform(*CPU)) for result in results],
        checks=[Check("mine", "training", *CPU, "failed", message, "parity train mine")],
    )
    cards = cards_of(Outline(run))
    assert {(c.title, c.fix, c.figures, c.command) for c in cards[:2]} == {
        (title, "Mend.", "from step 3", "parity train mine") for title in ("image", "a.{0-1}")
    }
    assert [card.lead for card in cards[2:]] == [error] * bool(error)
    assert render(run).count("&lt;training&gt; is off.") == summary(run).count("is off.") - 1 == 1


class Holder(nn.Cell):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def construct(self, x):
        return self.layers(x)


def test_a_cell_s_card_has_its_source_and_the_calling_test(tmp_path):
    reference, port, inputs = normalised(momentum=0.1)
    parity.compare_optimizers(reference, Holder(port), inputs, SGD).save(tmp_path)
    (card,) = cards_of(Outline(load_run(tmp_path / "results.json")))
    assert (card.title, card.cause) == ("layers.1", "batchnorm-momentum")
    assert [text.strip() for _, text, is_meant in card.code if is_meant] == ["self.layers = layers"]
    assert card.command.startswith("pytest ") and "test_a_cell_s_card" in card.command
