"""msprobe and troubleshooter beside `compare`, on a right BERT-base at 4 x 128.

`tox -e peers` installs them and runs this. Each of their steps needs a process of its own, since
both patch the frameworks. No time includes imports or loading. They write 6 GB to TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import Pair, alternate, seconds

STEPS = ("reference", "port", "compare")


def dumping(side, pair):
    """The model of that side, and a function that runs it once."""
    return (
        (pair.reference, pair.run_reference) if side == "reference" else (pair.port, pair.run_port)
    )


def msprobe(step, build, folder):
    """Whole tensors at the boundaries of cells, as parity compares them."""
    import mindspore as ms

    if step == "compare":
        from msprobe.msprobe import main

        ours, theirs = (next(folder.glob(f"{side}/**/dump.json")) for side in STEPS[1::-1])
        names = folder.parent / "names.yaml"
        sys.argv = ["msprobe", "compare", *map(str, ("-tp", ours, "-gp", theirs, "-cm", names))]
        sys.argv += ["-o", str(folder / "verdict")]
        return seconds(main)
    if step == "reference":
        from msprobe.pytorch import PrecisionDebugger
    else:
        total = ms.ops.ReduceSum()
        ms.mint.norm = lambda x: total(x * x) ** 0.5  # it has no CPU kernel
        from msprobe.mindspore import PrecisionDebugger

    everything = {"scope": [], "list": [], "data_mode": ["all"]}
    settings = {"task": "tensor", "level": "L0", "rank": [], "step": [], "tensor": everything}
    file = folder / f"{step}.json"
    file.write_text(json.dumps({**settings, "dump_path": str(folder / step)}))
    debugger = PrecisionDebugger(config_path=str(file))
    model, run = dumping(step, build())
    return seconds(lambda: (debugger.start(model=model), run(), debugger.stop(), debugger.step()))


def troubleshooter(step, build, folder):
    """Every operator, which it pairs by itself."""
    import mindspore as ms
    from mindspore.common import _stub_tensor, api

    # It imports two names that MindSpore has dropped.
    api._MindsporeFunctionExecutor = api._JitExecutor
    _stub_tensor.StubTensor = type("StubTensor", (ms.Tensor,), {})
    from troubleshooter import migrator

    places = {name: folder / name for name in STEPS}
    places[step].mkdir()
    if step == "compare":
        return seconds(lambda: migrator.api_dump_compare(*map(str, places.values())))
    model, run = dumping(step, build())

    def dump():
        migrator.api_dump_init(model, str(places[step]))
        migrator.api_dump_start()
        run()
        migrator.api_dump_stop()

    return seconds(dump)


TOOLS = {"msprobe": msprobe, "troubleshooter": troubleshooter}


def names_for_msprobe(pair, result):
    """The mapping that its user would write. JSON is YAML too."""
    modules = dict(pair.reference.named_modules())
    return {
        f"{layer.path}.{layer.type}": f"{path}.{type(modules[path]).__name__}"
        for layer in result.layers
        if layer.path and (path := layer.reference_path)
    }


def timed(tool, folder, flags):
    (folder / tool).mkdir()
    for step in STEPS:
        command = [sys.executable, __file__, *flags, "--step", tool, step]
        done = subprocess.run(command, cwd=folder / tool, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{tool} failed in its step {step!r}:\n{done.stdout[-2000:]}{done.stderr}")
        yield float((folder / tool / "seconds").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="on the smoke config, at 3 x 19")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()

    def build():
        return Pair.of("bert", 3, 19) if given.smoke else Pair.of("bert", 4, 128, True)

    if given.step:
        tool, step = given.step
        Path("seconds").write_text(str(TOOLS[tool](step, build, Path.cwd())))
        return
    pair = build()
    floor, ours = alternate(pair.bare, pair.compare, 7)
    print("| Tool | Time | Ratio to the floor | Times `compare` | Written |\n|---|---|---|---|---|")
    print(f"| `compare` | {ours:.2f} s | {ours / floor:.2f} | 1 | 0 |", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "names.yaml").write_text(json.dumps(names_for_msprobe(pair, pair.compare())))
        for tool in TOOLS:
            steps = list(timed(tool, folder, ["--smoke"] * given.smoke))
            size = sum(file.stat().st_size for file in (folder / tool).rglob("*")) / 1e9
            parts, whole = " + ".join(f"{step:.1f}" for step in steps), sum(steps)
            ratios = f"{whole / floor:.1f} | {whole / ours:.1f}"
            print(f"| {tool} | {parts} s | {ratios} | {size:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
