"""How near each 8-bit layer of `qopt bench` comes to its limit, on one thread of an x86 CPU.

A layer can be no faster than the multiplications of its method, nor than a copy of its input and
output. The multiplier's speed is that of a loop of nothing but its instruction, built with `cc`.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qopt import kernels
from qopt.bench.layers import LAYERS, Case, Layer
from qopt.bench.race import Race
from qopt.bench.runner import operator_for
from qopt.kernels._methods import Method

ROUNDS, TURNS, REGISTERS = 10, 20_000, 12
# By back end: the instruction, its registers, and its products of int16 and of bytes. Without
# VNNI, 32 exact products of bytes take two such instructions, so bytes are no faster.
MULTIPLIERS = {
    "avx2": ("vpmaddwd", "ymm", 16, 16),
    "avx512bw": ("vpmaddwd", "zmm", 32, 32),
    "avx512": ("vpdpbusd", "zmm", 32, 64),
}


def multiplying_loop(instruction: str, register: str, folder: Path) -> Callable[[], object]:
    lines = [
        f"{instruction} %{register}14, %{register}15, %{register}{n}" for n in range(REGISTERS)
    ]
    loop = [f"mov ${TURNS}, %eax", "1:", *lines, "dec %eax", "jnz 1b", "vzeroupper", "ret"]
    stack = '.section .note.GNU-stack, ""'
    (folder / "loop.s").write_text("\n".join([".globl run", "run:", *loop, stack, ""]))
    subprocess.run(["cc", "-shared", "loop.s", "-o", "loop.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "loop.so")).run


def multiplications(layer: Layer, method: Method, of_words: int, of_bytes: int) -> float:
    """In instructions, if no lane were wasted."""
    if method.kernel != "winograd":
        return layer.work / of_bytes
    side = (method.tile - 1) * layer.stride + 3
    return layer.work * side**2 / (9 * method.tile**2) / of_words


def main() -> None:
    backend = kernels.current_backend()
    if backend not in MULTIPLIERS:
        sys.exit(f"the multiplier of the back end {backend} is not known")
    instruction, register, *products = MULTIPLIERS[backend]
    with tempfile.TemporaryDirectory() as folder:
        loop = multiplying_loop(instruction, register, Path(folder))
    for layer in (layer for layer in LAYERS if layer.bits == 8):
        case = Case(layer)
        operator = operator_for(case)
        out = operator(case.x)
        source, target = np.ones((2, (case.x.size + out.size) // 2), np.uint8)
        calls = [partial(operator, case.x, out=out), partial(np.copyto, target, source), loop]
        race = Race(calls, threads=1)
        for _ in range(ROUNDS):
            race.run_round()
        taken, copying, looping = race.best
        each, name, multiplying = looping / (TURNS * REGISTERS), "table", 0.0
        if layer.kind != "table":
            (method,) = operator._weights.packed
            name, multiplying = method.kernel, each * multiplications(layer, method, *products)
        bound = "a copy" if copying > multiplying else f"{products[1] / each / 1e9:.0f} GMAC/s"
        share = max(copying, multiplying) / taken
        print(f"{layer.name}: {name}, {share:.0%} of {bound}", flush=True)


if __name__ == "__main__":
    main()
