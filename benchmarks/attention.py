"""The figures of docs/attention.md: each CPU kernel on causal attention, and the blocked kernel
against the eager one as the length grows.

    python benchmarks/attention.py [LENGTH ...]
"""

import sys

import parity
from parity.attention.measuring import Bench
from parity.attention.registry import find_kernels
from parity.attention.report import Report
from parity.attention.timing import repeating
from parity.frameworks.devices import Device

BLOCKED, EAGER = "mindspore-blocked", "mindspore-eager"
SHOWN = ["torch-sdpa", "torch-eager", EAGER, "mindspore-compiled", "mindspore-multihead", BLOCKED]


def main(lengths):
    parity.use_device("cpu")
    bench, timer = Bench(Device("cpu"), Device("cpu")), repeating(seconds=1.5, rounds=5)
    kernels = {kernel.name: kernel for kernel in find_kernels()}
    rows = {}

    def measure(name, case):
        if (name, case) not in rows:
            rows[name, case] = bench.measure(kernels[name], case, timer)
        return rows[name, case]

    first, *longer = lengths
    causal = [parity.AttentionCase(first), parity.AttentionCase(first, backward=True)]
    causal.append(parity.AttentionCase(first, phase="decode"))
    print(*Report([measure(name, case) for case in causal for name in SHOWN]).lines(), sep="\n")

    print(f"\n{'Case':44}{'eager ms':>10}{'blocked':>9}{'eager MB':>10}{'blocked':>9}")
    unmasked = [parity.AttentionCase(first, "full", backward=each) for each in (False, True)]
    slower = []
    for case in [*unmasked, *causal, *map(parity.AttentionCase, longer)]:
        eager, blocked = measure(EAGER, case), measure(BLOCKED, case)
        if not (eager.median and blocked.median):
            print(f"{case.name:44}{eager.reason or blocked.reason}")
            continue
        times = f"{eager.median * 1e3:10.1f}{blocked.median * 1e3:9.1f}"
        peaks = f"{(eager.peak_bytes or 0) / 1e6:10.0f}{(blocked.peak_bytes or 0) / 1e6:9.0f}"
        print(f"{case.name:44}{times}{peaks}", flush=True)
        slower += [case.name] * (blocked.median > eager.median)
    print(f"The blocked kernel is slower on: {', '.join(slower) or 'none'}")
    return bool(slower) or not Report(rows.values()).passed


if __name__ == "__main__":
    sys.exit(main([int(length) for length in sys.argv[1:]] or [1024, 2048, 4096]))
