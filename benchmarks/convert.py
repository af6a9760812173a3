"""The time and memory of `parity convert` on a sharded Llama-like checkpoint. Linux only.

The floor is to read each file and write it again with the safetensors library. Each measurement is
a process of its own, and leaves out its imports unless it says otherwise. It needs three times the
checkpoint's size in the temporary folder.

Usage: convert.py [GIGABYTES [SHARD_MEGABYTES [DTYPE [ROUNDS]]]]
"""

import json
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from parity import WeightMapping

WIDTH, INNER, HEADS, VOCABULARY = 2048, 5632, 16, 32000
Q, K, V, OUT = (f"model.layers.{{n}}.self_attn.{part}_proj.weight" for part in "qkvo")
GATE, UP, DOWN = (f"model.layers.{{n}}.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
NORMS = [f"model.layers.{{n}}.{part}_layernorm.weight" for part in ("input", "post_attention")]
LAYER = {
    **dict.fromkeys((Q, K, V, OUT), (WIDTH, WIDTH)),
    **dict.fromkeys((GATE, UP), (INNER, WIDTH)),
    DOWN: (WIDTH, INNER),
    **dict.fromkeys(NORMS, (WIDTH,)),
}
ENDS = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
ENDS["model.norm.weight"] = (WIDTH,)

RENAMED = {f"net.{name}": name for name in (*ENDS, *LAYER)}
REST = {f"net.{name}": name for name in (*ENDS, *NORMS)}
ROTARY = f"rotary_pairs({HEADS})"
MAPPINGS = {
    "renamed": RENAMED,
    "transposed and fused": {
        **REST,
        "net.lm_head.weight": "lm_head.weight | transpose",
        "blocks.{n}.qkv": {"join": [Q, K, V], "then": "transpose"},
        "blocks.{n}.gate_up": {"join": [GATE, UP], "then": "transpose"},
        "blocks.{n}.out": f"{OUT} | transpose",
        "blocks.{n}.down": f"{DOWN} | transpose",
    },
    "interleaved, split and rotary": {
        **REST,
        "blocks.{n}.qkv": {"join": [f"{Q} | {ROTARY}", f"{K} | {ROTARY}", V], "groups": HEADS},
        "blocks.{n}.gate_up": {"join": [GATE, UP], "groups": "rows"},
        "blocks.{n}.out": OUT,
        "blocks.{n}.down_a": f"{DOWN} | transpose | part(0, 2)",
        "blocks.{n}.down_b": f"{DOWN} | transpose | part(1, 2)",
    },
}


def make_checkpoint(folder, gigabytes, shard_megabytes, dtype):
    """Shards end wherever they are full, so the parts of some fused weights lie in two."""
    import torch
    from safetensors.torch import save_file

    kind = getattr(torch, dtype)
    per_layer, ends = (
        sum(map(torch.Size.numel, map(torch.Size, s.values()))) for s in (LAYER, ENDS)
    )
    layers = round((gigabytes * 1e9 / kind.itemsize - ends) / per_layer)
    shapes = {**ENDS, **{name.format(n=n): s for n in range(layers) for name, s in LAYER.items()}}
    noise, shards = torch.randn(VOCABULARY * WIDTH).to(kind), [{}]
    for name, shape in shapes.items():
        tensor = noise[: torch.Size(shape).numel()].view(shape)
        if sum(t.nbytes for t in (tensor, *shards[-1].values())) > shard_megabytes * 1e6:
            shards.append({})
        shards[-1][name] = tensor
    places = {}
    for number, shard in enumerate(filter(None, shards)):
        file = f"model-{number:05}.safetensors"
        save_file({name: tensor.clone() for name, tensor in shard.items()}, folder / file)
        places.update(dict.fromkeys(shard, file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measured(work):
    """Seconds, and the growth of the peak resident set in MB. Mapped pages count."""

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    Path("/proc/self/clear_refs").write_text("5")
    before, started = peak(), time.perf_counter()
    work()
    return time.perf_counter() - started, peak() - before


def rewrite(files, target):
    from safetensors.torch import load_file, save_file

    target.mkdir()
    return measured(lambda: [save_file(load_file(file), target / file.name) for file in files])


def convert(source, target, mapping):
    from parity import convert

    return measured(lambda: convert(source, target, mapping=mapping))


def command(source, target, mapping):
    line = [sys.executable, "-m", "parity", "convert", source, target, "--mapping", mapping]
    return measured(lambda: subprocess.run(line, check=True, capture_output=True))


def apart(work, *arguments):
    os.sync()  # so that the disk is not still busy with the last one
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def one_round(home, mapping):
    """Each timed run writes into page cache that was just freed.

    On a virtual machine, memory that is touched for the first time can be several times slower.
    """
    source, port, out = home / "source", home / "port.safetensors", home / "out"
    shards = sorted(source.glob("*.safetensors"))
    apart(rewrite, shards, out)
    shutil.rmtree(out)
    floor = apart(rewrite, shards, out)
    shutil.rmtree(out)
    whole = apart(command, source, port, mapping)
    port.unlink()
    there = apart(convert, source, port, mapping)
    apart(rewrite, shards, out)
    shutil.rmtree(out)
    back = apart(convert, port, out, mapping)
    shutil.rmtree(out)
    port.unlink()
    ratios = (seconds / floor[0] for seconds, _ in (there, back, whole))
    return floor[0], *ratios, there[1], back[1]


def main(gigabytes="4", shard_megabytes="500", dtype="bfloat16", rounds="3"):
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        (home / "source").mkdir()
        apart(make_checkpoint, home / "source", float(gigabytes), int(shard_megabytes), dtype)
        sizes = [file.stat().st_size for file in (home / "source").glob("*.safetensors")]
        print(f"{sum(sizes) / 1e9:.2f} GB of {dtype} in shards of up to {max(sizes) / 1e6:.0f} MB")
        print(f"{'mapping':30}   floor   there    back  with imports    MB there  MB back")
        for name, rules in MAPPINGS.items():
            WeightMapping.of(rules).save(home / "mapping.toml")
            rows = [one_round(home, home / "mapping.toml") for _ in range(int(rounds))]
            floor, there, back, whole, *megabytes = map(statistics.median, zip(*rows, strict=True))
            print(
                f"{name:30} {floor:5.1f} s {there:6.2f}x {back:6.2f}x {whole:12.2f}x "
                f"{megabytes[0]:11.0f} {megabytes[1]:8.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
