"""Analyze a plainly quantized detector, run the first finding's cure as it is printed, and
quantize the result in several ways. Exits with 1 unless that finding is about mixed ranges."""

import shlex
import subprocess
import sys

from simulator_models import arguments, feeds

import qopt

TARGETS = ("tidl", "rvc4")  # for hailo the scores survive plain quantizing
IMAGES = 4
AFTER = {"plain": {"effort": "plain"}, "default effort": {}, "16 bits": {"precision": "int16"}}


def figures(report: qopt.AnalyzeReport) -> str:
    return "; ".join(
        f"{output.part} {output.sqnr_db:.1f} dB, arg-max {output.argmax[0].share:.0%}"
        for output in report.outputs
    )


if __name__ == "__main__":
    given = arguments(__doc__, "yolo11n")
    given.cache.mkdir(parents=True, exist_ok=True)
    for name in given.models:
        data, cut = list(feeds(given, name, 0, IMAGES)), given.cache / f"{name}.cut.onnx"
        for target in TARGETS:
            model = given.corpus / f"{name}.onnx"
            qdq = qopt.quantize(model, data, target, effort="plain", verify=False).model
            report = qopt.analyze(model, qdq, data=data)
            first = report.findings[0]
            print(f"{name}, {target}: {first.kind} at {first.tensor}\n  {first.command}")
            print(f"  before: {figures(report)}", flush=True)
            if first.kind != "mixed_ranges":
                sys.exit(1)
            words = [str(cut) if word == "OUT" else word for word in shlex.split(first.command)]
            subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)
            for label, options in AFTER.items():
                qdq = qopt.quantize(cut, data, **options).model
                report = qopt.analyze(model, qdq, data=data, sensitivity=0)
                print(f"  cut, {label}: {figures(report)}", flush=True)
