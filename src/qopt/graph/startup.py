"""Import onnx, and leave its table of NumPy types until something reads it.

The table needs ml_dtypes, which takes longer to import than a small model takes to rewrite,
and matters only for bfloat16 and the narrower types. `core.PLAIN_TYPES` has NumPy's own.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_DEFERRED = ("ml_dtypes", "onnx._mapping")


class _Deferred(ModuleType):
    """Imports the module of its name when it is first used, and passes on its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system asks for these
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_onnx() -> None:
    """Only onnx's own modules keep the stand-ins. Any later import gets the real thing."""
    stand_ins = {name: _Deferred(name) for name in _DEFERRED if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        onnx = importlib.import_module("onnx")
        # A real import would have set this, and other packages read it.
        vars(onnx).setdefault("_mapping", sys.modules.get("onnx._mapping"))
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()
