"""Every error that gpumuster raises on purpose.

MusterError
├── InputError          a file or an argument is wrong
├── ClusterError        Ray cannot be reached, or fails at what it was asked
├── DiscoveryError      probing GPUs failed, which is not the same as finding none
└── PlacementError      the wait for a gang or a placement group ended without it
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpumuster.model.plan import Plan


class MusterError(Exception):
    """The base of gpumuster's errors."""


class InputError(MusterError, ValueError):
    """Bad input, with the file and the dotted field where they are known."""

    def __init__(self, cause: str, field: str | None = None, file: str | None = None) -> None:
        super().__init__(cause, field, file)
        self.cause = cause
        self.field = field
        self.file = file

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.field, self.cause) if part)

    def under(self, parent: str | int) -> InputError:
        """Return this error as seen from the mapping or list that holds its field."""
        head = f"[{parent}]" if isinstance(parent, int) else parent
        if self.field is None:
            return InputError(self.cause, head, self.file)
        joint = "" if self.field.startswith("[") else "."
        return InputError(self.cause, f"{head}{joint}{self.field}", self.file)


class ClusterError(MusterError):
    """Ray cannot be reached, or fails at what it was asked."""


class DiscoveryError(MusterError):
    """Probing a machine's GPUs failed, so it is unknown how many there are."""


class PlacementError(MusterError):
    """The wait ended without a placement. `plan` is the last verdict, with its causes."""

    def __init__(self, text: str, plan: Plan) -> None:
        super().__init__(text, plan)
        self.plan = plan

    def __str__(self) -> str:
        return str(self.args[0])
