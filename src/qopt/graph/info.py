"""What qopt stores in a model's metadata for later commands. docs/formats.md has the format."""

from typing import Annotated, Any

import msgspec
import onnx
from msgspec import UNSET, Meta, Struct, UnsetType

from qopt.errors import QoptError

KEY = "qopt"
VERSION = 1

Numbers = Annotated[tuple[float, ...], Meta(min_length=1)]


class TargetRecord(Struct, frozen=True):
    name: str  # a shipped target's, or a folder's path
    sdk: str = ""
    soc: str = ""
    arithmetic: str = ""
    firmware: str | UnsetType = UNSET  # only if it is later than the SDK's stock one

    @property
    def chip(self) -> str:
        return " ".join(filter(None, (self.name, self.sdk, self.soc)))


class InputRecord(Struct, frozen=True, omit_defaults=True):
    """How an image becomes an input. If it is `folded`, the model does that itself."""

    folded: bool
    mean: Numbers
    std: Numbers
    swap_rb: bool
    nhwc: bool | None = None  # only if folded
    uint8: bool | None = None
    resize: str | None = None  # only if not


class TwoBytesRecord(Struct, frozen=True):
    axis: int
    dtype: int


class EqualizationRecord(Struct, frozen=True):
    axis: int
    factors: tuple[Annotated[float, Meta(gt=0)], ...]


class QuantizationRecord(Struct, frozen=True):
    effort: str
    precision: dict[str, str] = {}
    max_16bit: float | None = None
    min_sqnr: float | None = None
    keep: float | None = None
    trial: tuple[str, ...] = ()  # the inputs that had a range in place of data
    float16: tuple[str, ...] = ()
    host: tuple[str, ...] = ()  # the tensors that the host computes in float


class ModelInfo(Struct, frozen=True, omit_defaults=True):
    target: TargetRecord | None = None
    disabled: tuple[str, ...] = ()  # the rules that the user has switched off
    preprocessing: dict[str, InputRecord] = {}
    two_bytes: dict[str, TwoBytesRecord] = {}
    equalization: dict[str, EqualizationRecord] = {}
    quantization: QuantizationRecord | None = None
    tail: str | UnsetType | None = UNSET  # its tail's checksum; None if it is known to have none
    tail_checksum: str | None = None  # in a tail

    @property
    def folded(self) -> dict[str, InputRecord]:
        return {name: record for name, record in self.preprocessing.items() if record.folded}


class _Versioned(Struct):
    version: int


def read_info(model: onnx.ModelProto) -> ModelInfo:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return ModelInfo()
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise QoptError(f"a newer qopt wrote this model (metadata {version})", "upgrade qopt")
        return msgspec.json.decode(text, type=ModelInfo)
    except msgspec.MsgspecError as error:
        raise QoptError(
            f"the model's metadata entry {KEY!r} is damaged: {error}",
            "start again from the exported model, or delete that entry",
        ) from None


def update_info(model: onnx.ModelProto, **fields: Any) -> None:
    facts = msgspec.to_builtins(msgspec.structs.replace(read_info(model), **fields))
    text = msgspec.json.encode({"version": VERSION, **facts}, order="sorted").decode()
    entry = next((entry for entry in model.metadata_props if entry.key == KEY), None)
    (entry or model.metadata_props.add(key=KEY)).value = text
