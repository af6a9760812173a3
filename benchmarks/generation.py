"""The time of `compare_generation` as a ratio to the time that it spends inside the two models."""

import time
from collections import Counter

import torch
from common import seconds

import parity
from parity.harness.cases import Case
from parity_models import gpt2, llama, t5

CASES = [
    (llama.PORT, False),
    (t5.PORT, False),
    (llama.PORT, True),
    (t5.PORT, True),
    (gpt2.LM, True),
]


def clock(model, method, spent):
    """Add the time of each of the model's top-level calls to ``spent``."""
    kind = type(model)
    plain = getattr(kind, method)

    def timed(*args, **kwargs):
        started, spent["depth"] = time.perf_counter(), spent["depth"] + 1
        try:
            return plain(*args, **kwargs)
        finally:
            spent["depth"] -= 1
            spent["seconds"] += (time.perf_counter() - started) * (not spent["depth"])

    timed.__wrapped__ = plain
    model.__class__ = type(kind.__name__, (kind,), {method: timed, "__module__": kind.__module__})


def measure(declared, pretrained):
    reference, port, inputs = Case(declared, pretrained).build()
    spent = Counter()
    clock(port, "construct", spent)
    clock(reference, "forward", spent)
    if reference.config.is_encoder_decoder:  # generate calls it directly
        clock(reference.encoder, "forward", spent)
    result = parity.compare_generation(reference, port, inputs)
    assert result.passed
    inside = spent["seconds"]
    given = {name: inputs[name][:1, -8:] for name in ("input_ids", "attention_mask")}
    given["attention_mask"][:] = 1
    start = {"decoder_start_token_id": 0} if reference.config.is_encoder_decoder else {}
    spent.clear()
    whole = seconds(lambda: parity.generate(port, given, max_new_tokens=32, **start))
    error = max(step.measurement.error for step in result.generation.steps)
    return inside, result.seconds, whole / spent["seconds"], error


def main():
    parity.use_device("cpu")
    torch.set_num_threads(1)
    print("port                 models  compare_generation  ratio  generate's ratio  worst step")
    for declared, pretrained in CASES:
        inside, whole, decoding, error = measure(declared, pretrained)
        print(
            f"{Case(declared, pretrained).name:20} {inside:5.1f}s {whole:18.1f}s "
            f"{whole / inside:6.2f} {decoding:17.2f} {error:11.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
