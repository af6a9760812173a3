"""Results and runs for the tests of the report."""

import json
import re
from dataclasses import replace
from functools import cache

import parity
from parity.report.run import Check, NotRun, Run
from parity.report.sections import Chart, Passage, Section, Series, Table
from parity.result import Problem, Unpaired
from tests.zoo import encoder

HOSTILE = (
    "</script><img src=x onerror=alert(1)><!--models--><script>alert(2)</script>\"'`|*b*{{7*7}}&lt;"
)


@cache
def faulty():
    """One culprit's output is wrong, and the other hands a wrong tensor to its part."""
    return parity.compare(*encoder.build({"scale": [0], "gelu": [1]}), name="encoder")


@cache
def sound():
    return parity.compare(*encoder.build(), name="sound")


def deep(count):
    """The faulty result over and over, with so many layers."""
    result = faulty()
    *layers, top = result.layers

    def moved(record, block):
        return replace(record, path=f"model.decoder.stages.{block}.{record.path}")

    blocks = range(-(-count // len(layers)))
    layers = [moved(layer, block) for block in blocks for layer in layers][: count - 1]
    culprits = [moved(culprit, block) for block in blocks[:-1] for culprit in result.culprits]
    return replace(result, layers=[*layers, top], culprits=culprits)


def hostile():
    """A run in which every text that a user can set is `HOSTILE`."""
    result, text = faulty(), HOSTILE
    bound = replace(result.layers[0].own_limit, reason=text)
    named = {"path": text, "type": text, "reference_paths": (text,), "own_limit": bound}
    layer = replace(next(each for each in result.layers if each.status == "culprit"), **named)
    fields = (
        "path",
        "reference_path",
        "cause",
        "explanation",
        "file",
        "evidence",
        "fix",
        "command",
    )
    culprit = replace(result.culprits[0], **dict.fromkeys(fields, text), code=((1, text),))
    result = replace(
        result,
        name=text,
        environment=replace(result.environment, versions={text: text}, emulated=[text]),
        layers=[layer, result.layers[-1]],
        culprits=[culprit],
        outputs=[replace(result.outputs[0], name=text)],
        unpaired=[Unpaired(side, f"{text}2", text, text) for side in ("port", "reference")],
        problems=[Problem("weight", f"{text}3")],
        notes=[text],
    )
    chart = Chart(text, text, text, [Series(text, [1, 2], [3, 4])], marks=[(1, text)])
    blocks = [Passage(text), Passage(text, True), Table(text, [text], [[text]], [0]), chart]
    check = Check(text, text, text, text, text, "failed", f"{text}\n```\n{text}", text)
    return Run([result], [NotRun(text, text)], [Section(text, text, False, text, blocks)], [check])


def data_of(page):
    return json.loads(re.search(r'id="models">(.*?)</script>', page, re.DOTALL)[1])
