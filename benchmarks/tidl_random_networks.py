"""The share of random networks that are over 10 dB worse in the `tidl` profile than in `onnx`.

Run it with another release's Python to measure that release on the same networks.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_networks import CHIPS, decibels, is_spoiled, random_network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=150)
    parser.add_argument("--first-seed", type=int, default=1000)
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.networks)
    for precision in ("int8", "int16"):
        figures = np.array(
            [decibels(*random_network(s), *CHIPS[s % len(CHIPS)], precision) for s in seeds]
        )
        losses = figures[:, 0] - figures[:, 1]
        spoiled = [seed for seed, pair in zip(seeds, figures, strict=True) if is_spoiled(*pair)]
        print(
            f"{precision}: {np.mean(losses > 10):.1%} lose over 10 dB, and "
            f"{len(spoiled) / len(seeds):.1%} also end below 50 dB; the median loss is "
            f"{np.median(losses):.1f} dB, and the largest {losses.max():.1f} dB"
        )
        for seed in spoiled:
            onnx_db, tidl_db = figures[seed - given.first_seed]
            print(f"  seed {seed}", *CHIPS[seed % len(CHIPS)], f"{onnx_db:.0f} -> {tidl_db:.0f} dB")


if __name__ == "__main__":
    main()
