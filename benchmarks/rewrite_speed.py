"""Time `qopt rewrite --no-verify` beside onnxsim and onnxscript's optimizer, as whole processes.

    python benchmarks/rewrite_speed.py MODEL.onnx... [--nodes 20000] [--peers PYTHON]

The peers' Python needs `pip install onnxsim onnxscript onnxruntime`. Runs are interleaved,
and the best of each tool is shown, with its peak memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = {
    "onnxsim": "import sys, onnx, onnxsim\n"
    "onnx.save(onnxsim.simplify(onnx.load(sys.argv[1]))[0], sys.argv[2])",
    "onnxscript": "import sys, onnx_ir, onnxscript.optimizer\n"
    "model = onnx_ir.load(sys.argv[1])\n"
    "onnxscript.optimizer.optimize(model)\n"
    "onnx_ir.save(model, sys.argv[2])",
}


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds, seconds of CPU time, and peak resident megabytes."""
    start = time.perf_counter()
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--nodes", type=int, action="append", default=[], help="a generated graph")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--only", nargs="+", default=["qopt", *PEERS])
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out, models = str(Path(folder, "out.onnx")), given.models
        for count in given.nodes:
            models.append(Path(folder, f"{count}_nodes.onnx"))
            script = Path(__file__).with_name("generated_graph.py")
            subprocess.run([sys.executable, script, str(count), models[-1]], check=True)
        for model in models:
            ours = ["-m", "qopt", "rewrite", str(model), out, "--target", "tidl", "--no-verify"]
            commands = {"qopt": [sys.executable, *ours]}
            commands |= {
                name: [given.peers, "-c", code, str(model), out] for name, code in PEERS.items()
            }
            runs = [
                {name: measure(commands[name]) for name in given.only} for _ in range(given.runs)
            ]
            size = model.stat().st_size / 2**20
            for name in given.only:
                seconds, busy, peak = min(run[name] for run in runs)
                print(
                    f"{model.stem:16} {name:11} {seconds:6.2f} s ({busy:.2f} s of CPU)",
                    f"{peak:6.0f} MB ({peak / size:.1f} x the file)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
