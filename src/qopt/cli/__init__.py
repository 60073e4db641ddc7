"""The `qopt` command."""

import click


@click.group()
def main() -> None:
    """Get an ONNX model onto an edge NPU."""
