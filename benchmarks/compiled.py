"""The time of `compare` in graph mode, as a ratio to compiling and running the port once bare."""

import copy
import resource
import sys
import time
from dataclasses import replace

import mindspore as ms
import torch

import parity
from parity.harness.cases import Case
from parity_models import bert, gpt2, llama, t5, vit

DEEP = copy.deepcopy(llama.PORT.config)
DEEP.num_hidden_layers = 20
CASES = {
    "llama": Case(llama.PORT),
    "llama-20-blocks": Case(replace(llama.PORT, config=DEEP)),
    **{
        f"{port.name}-pretrained": Case(port, pretrained=True)
        for port in (bert.PORT, gpt2.LM, t5.PORT, vit.PORT, llama.PORT)
    },
}


def main(name):
    parity.use_device("cpu")
    torch.set_num_threads(1)
    case = CASES[name]
    reference, port, inputs = case.build()
    options = {"limits": case.port.limits, "excuse": case.port.excuse}
    result = parity.compare(reference, port, inputs, **options, mode="graph")
    assert result.passed, result
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    ms.set_context(mode=ms.GRAPH_MODE)
    started = time.perf_counter()
    port(**{key: ms.Tensor(value) for key, value in inputs.items()})[0].asnumpy()
    bare = time.perf_counter() - started
    own = max(layer.own.error for layer in result.layers if layer.own)
    print(
        f"{name}: {len(result.layers)} layers, bare {bare:.1f}s, compare {result.seconds:.1f}s, "
        f"ratio {result.seconds / bare:.1f}, peak memory {peak:.1f} GB, worst own error {own:.1e}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CASES:
        sys.exit(f"Give one of: {', '.join(CASES)}")
    main(sys.argv[1])
