"""The time of `load_weights`, as a ratio to a bare pass of each model and a copy of the weights."""

from common import Pair, alternate, seconds

import parity

CASES = [
    ("bert", 4, 128, True, None, 3),
    ("gpt2", 4, 128, True, None, 3),
    ("bert", 1, 24, True, None, 3),
    ("bert", 3, 19, False, None, 15),
    ("bert", 3, 19, False, 20, 3),
]


def row(name, batch, length, pretrained, depth, rounds):
    pair = Pair.of(name, batch, length, pretrained, depth)

    def find():
        return parity.load_weights(pair.reference, pair.port, pair.inputs)

    def floor():
        parity.load_weights(pair.reference, pair.port, rules=mapping)
        pair.bare(port_passes=1)

    mapping = find()
    bare, found = alternate(floor, find, rounds)
    for block in pair.port.blocks:
        block.attention.scale = 1.0
    failing = seconds(find)
    assert find().rules == mapping.rules
    model = f"{name}-pretrained" if pretrained else f"{name}, {len(pair.port.blocks)} blocks"
    ratios = f"{found / bare:5.2f} {failing / bare:13.2f}"
    return f"{model:18} {batch} x {length:<3} {bare:6.2f}s {found:6.2f}s  {ratios}"


if __name__ == "__main__":
    print("model              input     floor   found  ratio  with a fault in every block")
    for case in CASES:
        print(row(*case), flush=True)
