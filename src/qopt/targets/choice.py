"""Settle which target a call means: the one that it names, or the one that the model remembers."""

import os
from typing import NamedTuple

from msgspec import UNSET

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.info import TargetRecord, update_info
from qopt.targets.target import Target, load_target, shipped_targets


class TargetRequest(NamedTuple):
    name: str | os.PathLike[str] | None
    sdk: str | None
    soc: str | None

    def resolve(self, graph: Graph) -> Target:
        remembered = graph.info.target
        name = remembered.name if self.name is None and remembered else self.name
        if name is None:
            choices = ", ".join(shipped_targets())
            raise QoptError(
                "no target is given", f"add --target with {choices}, or a target folder"
            )
        if remembered and (_spelled(name), self.sdk, self.soc) == (remembered.name, None, None):
            return load_target(
                name, remembered.firmware or remembered.sdk or None, remembered.soc or None
            )
        return load_target(name, self.sdk, self.soc)


def _spelled(name: str | os.PathLike[str]) -> str:
    shipped = isinstance(name, str) and name.lower() in shipped_targets()
    return os.fspath(name).lower() if shipped else os.fspath(name)


def remember_target(graph: Graph, target: Target, request: TargetRequest) -> None:
    remembered = graph.info.target
    name = remembered.name if request.name is None and remembered else _spelled(request.name or "")
    firmware = target.patch or UNSET
    record = TargetRecord(name, target.sdk, target.soc, target.scheme.arithmetic, firmware)
    update_info(graph.header, target=record)
