"""One JUnit file for a night: a test suite for each stage, and one for the baselines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.nightly.baselines import place_of
from parity.nightly.commands import JUNIT_FILE
from parity.nightly.launching import Outcome, tail
from parity.nightly.regressions import Verdict

_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_TAGS = {"failed": "failure", "crashed": "error", "skipped": "skipped"}


def junit(outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> str:
    root = Element("testsuites", name="parity nightly")
    root.extend([*map(_stage, outcomes), _baselines(verdicts)])
    for element in (*root, root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for name, tag in _COUNTS.items():
            element.set(name, str(len(element.findall(f".//testcase/{tag}"))))
    text = ElementTree.tostring(root, encoding="unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _ILLEGAL.sub("\ufffd", text) + "\n"


def _stage(outcome: Outcome) -> Element:
    suite = Element("testsuite", name=outcome.name, time=f"{outcome.seconds:.3f}")
    if outcome.folder:
        with suppress(OSError, ElementTree.ParseError):  # it crashed, or is no pytest
            suite.extend(ElementTree.parse(outcome.folder / JUNIT_FILE).findall(".//testcase"))
    for case in suite:  # the same test runs in several stages
        case.set("classname", f"{outcome.name}.{case.get('classname', '')}".rstrip("."))
    is_told = any(case.find(tag) is not None for case in suite for tag in ("failure", "error"))
    if not len(suite) or outcome.status == "crashed" or not (outcome.passed or is_told):
        case = SubElement(suite, "testcase", classname=outcome.name, name="stage")
        if tag := _TAGS.get(outcome.status):
            log = tail(outcome.folder) if outcome.folder and not outcome.passed else ""
            SubElement(case, tag, message=outcome.remark or outcome.status).text = log
    return suite


def _baselines(verdicts: Sequence[Verdict]) -> Element:
    suite = Element("testsuite", name="baselines")
    for verdict in verdicts:
        name = place_of(verdict.snapshot).with_suffix("").as_posix()
        case = SubElement(suite, "testcase", classname="baselines", name=name)
        if texts := [finding.text for finding in verdict.regressions]:
            changes = [f"Changed: {change}" for change in verdict.changes]
            SubElement(case, "failure", message=texts[0]).text = "\n".join(texts + changes)
        elif not verdict.has_baseline:
            SubElement(case, "skipped", message="No baseline yet.")
    return suite
