"""The errors that qopt raises on purpose."""


class QoptError(Exception):
    """Bad input. The message names the cause, and `help` the fix."""

    def __init__(self, message: str, help: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.help = help

    def __str__(self) -> str:
        return f"{self.message}\n  help: {self.help}" if self.help else self.message
