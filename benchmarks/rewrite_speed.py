"""Time `qopt rewrite --no-verify` beside onnxsim and onnxscript's optimizer, as whole processes.

    python benchmarks/rewrite_speed.py MODEL... [--chain NODES] [--mixed NODES] [--peers PYTHON]

The peers' Python needs `pip install onnxsim onnxscript onnxruntime`. Runs are interleaved,
each writes a new file, and the best of each tool is shown, with its peak memory.
"""

import argparse
import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GENERATED = ("chain", "mixed")  # see generated_graph.py
PEERS = {
    "onnxsim": "import sys, onnx, onnxsim\n"
    "onnx.save(onnxsim.simplify(onnx.load(sys.argv[1]))[0], sys.argv[2])",
    "onnxscript": "import sys, onnx_ir, onnxscript.optimizer\n"
    "model = onnx_ir.load(sys.argv[1])\n"
    "onnxscript.optimizer.optimize(model)\n"
    "onnx_ir.save(model, sys.argv[2])",
}


def measure(command: list[str], out: str) -> tuple[float, float, float]:
    """Seconds, seconds of CPU time, and peak resident megabytes."""
    Path(out).unlink(missing_ok=True)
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
    for kind in GENERATED:
        parser.add_argument(f"--{kind}", type=int, action="append", default=[], metavar="NODES")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--only", nargs="+", default=["qopt", *PEERS])
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    # pip has compiled the peers' sources, and does not do so for an editable install.
    compileall.compile_dir(Path(importlib.util.find_spec("qopt").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        out, models = str(Path(folder, "out.onnx")), given.models
        for kind, count in ((k, count) for k in GENERATED for count in getattr(given, k)):
            models.append(Path(folder, f"{kind}_{count}.onnx"))
            script = Path(__file__).with_name("generated_graph.py")
            subprocess.run([sys.executable, script, kind, str(count), models[-1]], check=True)
        for model in models:
            ours = ["-m", "qopt", "rewrite", str(model), out, "--target", "tidl", "--no-verify"]
            commands = {"qopt": [sys.executable, *ours]}
            commands |= {
                name: [given.peers, "-c", code, str(model), out] for name, code in PEERS.items()
            }
            runs = [
                {name: measure(commands[name], out) for name in given.only}
                for _ in range(given.runs)
            ]
            size = model.stat().st_size / 2**20
            best = {name: min(run[name] for run in runs) for name in given.only}
            for name, (seconds, busy, peak) in best.items():
                print(
                    f"{model.stem:16} {name:11} {seconds:6.2f} s ({busy:.2f} s of CPU)",
                    f"{peak:6.0f} MB ({peak / size:.1f} x the file)",
                    flush=True,
                )
            if "qopt" in best and (peers := [best[name][0] for name in best if name != "qopt"]):
                speed = min(peers) / best["qopt"][0]
                print(f"{model.stem:16} {speed:.2f} x the speed of the fastest peer", flush=True)


if __name__ == "__main__":
    main()
