"""The check that a saved object's format is one that this release reads."""

from optiframe.errors import CheckpointError

STATE_FORMAT = 4
"""The format in which an optimizer's state is saved, by any route."""


def readable(version: object, newest: int, what: str) -> int:
    """`version` as a number, if this release reads it. `what` names the saved object in errors."""
    if not str(version).isdecimal() or int(str(version)) < 1:
        raise CheckpointError(f"{what} is damaged: its format is {version!r}")
    if int(str(version)) > newest:
        raise CheckpointError(
            f"{what} has format {version}, but this optiframe reads up to {newest}; "
            "upgrade optiframe"
        )
    return int(str(version))
