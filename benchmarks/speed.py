"""The time of `compare` as a ratio to one bare reference pass and two bare port passes."""

from common import Pair, alternate, seconds
from mindspore import nn

CASES = [
    ("bert", 4, 128, True, 5),
    ("gpt2", 4, 128, True, 3),
    ("bert", 1, 384, True, 3),
    ("bert", 1, 24, True, 9),
    ("bert", 3, 19, False, 41),
    ("gpt2", 3, 19, False, 41),
]


def main():
    print("model             input    bare   compare  ratio  first call  with a fault")
    for name, batch, length, pretrained, rounds in CASES:
        pair = Pair.of(name, batch, length, pretrained)
        pair.bare()
        first = seconds(pair.compare)
        assert pair.compare().passed
        bare, compared = alternate(pair.bare, pair.compare, rounds)
        # A fault between cells, which takes the most passes to place.
        pair.port.blocks[1].attention.scale = 1.0
        pair.port.blocks[0].feed_forward.act = nn.ReLU()
        failing = seconds(pair.compare)
        print(
            f"{name + ('-pretrained' if pretrained else '-smoke'):16} {batch:2} x {length:<3} "
            f"{bare:6.3f}s {compared:6.3f}s  {compared / bare:5.2f}  {first / bare:10.2f}  "
            f"{failing / bare:12.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
