#!/usr/bin/env python3
"""Parse model.onnx into model.har, as `hailo parser onnx` does, for a model that takes signals.

Left to itself, the parser reads an input of [batch, channels, length] as [batch, length, channels].
"""

import argparse
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hw-arch", required=True)
    for flag in ("--signals", "--start-node-names", "--end-node-names"):
        parser.add_argument(flag, nargs="+", required=True)
    given = parser.parse_args()

    from hailo_sdk_client import ClientRunner
    from hailo_sdk_client.exposed_definitions import Dims

    runner = ClientRunner(hw_arch=given.hw_arch)
    runner.translate_onnx_model(
        str(HERE / "model.onnx"),
        "model",
        start_node_names=given.start_node_names,
        end_node_names=given.end_node_names,
        net_input_format={name: [Dims.BATCH, Dims.CHANNELS, Dims.WIDTH] for name in given.signals},
    )
    runner.save_har(str(HERE / "model.har"))


if __name__ == "__main__":
    main()
