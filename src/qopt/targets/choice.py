"""Settle which target a call means: the one that it names, or the one that the model remembers."""

import os
from typing import NamedTuple

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.metadata import read_metadata, update_metadata
from qopt.targets.target import Target, load_target, shipped_targets


class TargetRequest(NamedTuple):
    name: str | os.PathLike[str] | None
    sdk: str | None
    soc: str | None

    def resolve(self, graph: Graph) -> Target:
        remembered = {k: str(v) for k, v in read_metadata(graph.header).get("target", {}).items()}
        name = self.name if self.name is not None else remembered.get("name")
        if name is None:
            choices = ", ".join(shipped_targets())
            raise QoptError(
                "no target is given", f"add --target with {choices}, or a target folder"
            )
        if _spelled(name) == remembered.get("name") and self.sdk is None and self.soc is None:
            return load_target(name, remembered.get("sdk") or None, remembered.get("soc") or None)
        return load_target(name, self.sdk, self.soc)


def _spelled(name: str | os.PathLike[str]) -> str:
    shipped = isinstance(name, str) and name.lower() in shipped_targets()
    return os.fspath(name).lower() if shipped else os.fspath(name)


def remember_target(graph: Graph, target: Target, request: TargetRequest) -> None:
    remembered = read_metadata(graph.header).get("target", {})
    name = remembered["name"] if request.name is None else _spelled(request.name)
    chip = {"sdk": target.sdk, "soc": target.soc, "arithmetic": target.scheme.arithmetic}
    update_metadata(graph.header, target={"name": name, **chip})
