"""The arithmetic profiles, and the choice of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onnx import ModelProto

from qopt.errors import QoptError, unknown_name
from qopt.graph.info import TargetRecord, read_info, update_info
from qopt.rulelang.values import Version
from qopt.sim.network import Network
from qopt.sim.profiles.base import Profile
from qopt.sim.profiles.onnx import Onnx
from qopt.sim.profiles.tflite import Tflite
from qopt.sim.profiles.tidl import Tidl
from qopt.sim.profiles.tidl_paths import Chip
from qopt.targets.target import Target, load_target

_PROFILES: dict[str, type[Profile]] = {p.name: p for p in (Onnx, Tflite, Tidl)}


@dataclass(frozen=True)
class Arithmetic:
    kind: type[Profile]
    build: Callable[[Network], Profile]
    chip: Chip | None = None
    caveat: str = ""
    fusing_target: Target | None = None  # if its compiler fuses layers past a Q/DQ pair

    @property
    def description(self) -> str:
        chip = f" (SDK {self.chip.sdk}, {self.chip.soc})" if self.chip else ""
        return f"qopt's simulator with the {self.kind.name} arithmetic{chip}"


def choose_arithmetic(
    name: str | None, sdk: str | None, soc: str | None, model: ModelProto
) -> Arithmetic:
    """Without a name, it is that of the target which the model remembers."""
    target = read_info(model).target or TargetRecord("")
    own = target.arithmetic or (Tidl if target.name == Tidl.name else Onnx).name
    kind = _PROFILES.get(str(name or own).strip().lower())
    if kind is None:
        raise unknown_name("arithmetic", str(name or own), _PROFILES)
    if kind is Tidl:
        if own == Tidl.name and sdk is None and soc is None:
            sdk, soc = target.firmware or target.sdk or None, target.soc or None
        tidl = load_target(Tidl.name, sdk, soc)
        # A user's target may borrow the arithmetic, and has layers of its own.
        is_borrowed = own == Tidl.name and target.name != Tidl.name
        chip, fusing = _chip(tidl), None if is_borrowed else tidl
        return Arithmetic(kind, partial(Tidl, chip=chip), chip, fusing_target=fusing)
    if sdk is not None or soc is not None:
        raise QoptError(
            f"the {kind.name} arithmetic is the same on every SDK and SoC",
            "add --arithmetic tidl, or leave out --sdk and --soc",
        )
    caveat = ""
    if made_for := target.name:
        caveat = f"the model is for {made_for}, whose arithmetic {kind.name} only approximates"
    return Arithmetic(kind, kind, caveat=caveat)


def arithmetic_of(target: Target | None, name: str | None = None) -> Arithmetic:
    """The target's own, or the one of this name on the target's chip."""
    model = ModelProto()
    if target is not None:
        chip = target.patch or target.sdk, target.soc
        update_info(model, target=TargetRecord(target.name, *chip, target.scheme.arithmetic))
    return choose_arithmetic(name, None, None, model)


def _chip(target: Target) -> Chip:
    """An SDK stands for its stock firmware, unless it names a later one, as in 11_00_08_00."""
    firmware = tuple(Version.key(target.patch or target.stock_firmware)[:3])
    return Chip(f"{target.sdk}.{firmware[2]}" if target.patch else target.sdk, target.soc, firmware)
