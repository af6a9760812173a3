"""The time of `compare` for each block, as the smoke BERT gets deeper."""

from common import Pair, alternate


def main():
    print("blocks  layers    bare  compare  ms a block  ratio")
    for depth in (12, 50, 100, 200):
        pair = Pair.of("bert", 3, 19, depth=depth)
        result = pair.compare()
        assert result.passed, str(result)
        bare, compared = alternate(pair.bare, pair.compare, 3)
        print(
            f"{depth:6}  {len(result.layers):6} {bare:6.2f}s  {compared:6.2f}s  "
            f"{1e3 * compared / depth:10.1f}  {compared / bare:5.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
