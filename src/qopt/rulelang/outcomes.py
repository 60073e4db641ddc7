"""The ways in which a rule does not fire."""

from collections.abc import Callable
from typing import NamedTuple

from qopt.errors import QoptError

FIXED_SHAPE = "a fixed shape"


class Reason(NamedTuple):
    needs: str
    found: str = ""

    def __str__(self) -> str:
        return f"needs {self.needs}" + (f"; found {self.found}" if self.found else "")


class Declined(Exception):
    """The rule does not apply here. Most declines are never shown, so the words come late."""

    def __init__(self, reason: Reason | Callable[[], Reason]) -> None:
        self._reason = reason

    @property
    def reason(self) -> Reason:
        return self._reason if isinstance(self._reason, Reason) else self._reason()


class RuleError(QoptError):
    """A mistake in a rule file."""

    def __init__(self, path: str, line: int, message: str, help: str | None = None) -> None:
        super().__init__(f"{path}:{line}: {message}", help)
