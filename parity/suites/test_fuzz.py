"""The port agrees with its reference on other configs and inputs than the declared ones."""

import pytest

from parity.errors import ParityError
from parity.fuzzing.pins import folder_of
from parity.fuzzing.sections import first_comparison, fuzz_section
from parity.harness.registry import spec_of
from parity.plugin import FUZZED, OUTCOME, settings_of
from parity.report.gathering import options_of
from parity.report.storage import to_plain


def test_other_configs_and_inputs_agree(case, request, exhibit):
    from parity.fuzzing.running import fuzz

    config, port = request.config, case.port
    given, root = config.option, config.rootpath
    outcome = request.node.stash[OUTCOME] = {"name": f"{port.name}-fuzz", "error": "It crashed."}
    try:
        result = fuzz(
            port,
            given.parity_fuzz,
            seed=given.parity_fuzz_seed,
            pins=folder_of(port, root),
            spec=spec_of(port, given.parity_port, config.getini("parity_ports"), root),
            settings=settings_of(config),
        )
    except ParityError as error:
        failure = outcome["error"] = str(error)
    else:
        request.node.user_properties.append((FUZZED, "\n  ".join([result.headline, *result.notes])))
        exhibit(fuzz_section(result))
        if result.passed:
            del request.node.stash[OUTCOME]
            return
        failure = outcome["error"] = str(result)
        first, outcome["command"] = first_comparison(result, options_of(config))
        if first is not None:
            outcome["result"] = to_plain(first)
        elif result.counterexamples:  # it ran, and only its section tells what it found
            request.node.stash[OUTCOME] = {"name": "", "command": outcome["command"]}
    pytest.fail(failure, pytrace=False)
