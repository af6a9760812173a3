"""`emulate_missing_kernels`: run a port that was written for Ascend on a CPU."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from importlib.util import find_spec

from parity.emulation import ledger
from parity.errors import UsageError


@contextmanager
def emulate_missing_kernels() -> Iterator[set[str]]:
    """Inside the block, compute each MindSpore operator that the device has no kernel for.

    In-place operators, which do nothing on a CPU, write as they do on Ascend. The block gives the
    set of operators emulated so far. It covers this thread, in PyNative.
    """
    if not find_spec("torch"):
        raise UsageError("Emulation computes the missing operators with torch. Install torch.")
    from parity.frameworks import emulation, emulation_routes

    with emulation.filling_in(), emulation_routes.as_on_ascend(), ledger.emulating() as names:
        yield names


def emulating_if(wanted: bool) -> AbstractContextManager[set[str]]:
    return emulate_missing_kernels() if wanted else nullcontext(set())


def on_request(run: Callable[[Namespace], int]) -> Callable[[Namespace], int]:
    """Let a command that runs ports on the CPU honour ``--emulate``."""

    @wraps(run)
    def command(arguments: Namespace) -> int:
        if arguments.emulate:  # MindSpore takes its settings only before anything runs
            from parity.comparison import use_device

            use_device("cpu")
        with emulating_if(arguments.emulate):
            return run(arguments)

    return command
