"""What the operations of one ACCEPT share, and are validated against."""

from dataclasses import dataclass

from offerd.allocator import Acceptance
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.model.errors import OfferdError

MAX_ERROR_LENGTH = 2000


class InvalidOffersError(OfferdError):
    """The offers of an ACCEPT are invalid, or became invalid while it was being carried out."""


@dataclass(slots=True)
class AcceptContext:
    master: Master
    framework: Framework
    agent: Agent
    role: str
    acceptance: Acceptance
    is_cancelled: bool = False
    owes_checkpoint: bool = False  # See `operations.applying.send_checkpoint`.

    def require_offers(self) -> None:
        """Raise if the ACCEPT has been cancelled. Call this in the same step that uses `acceptance`."""
        if self.is_cancelled:
            raise InvalidOffersError("The agent or the framework changed while the ACCEPT was being carried out")


def shorten_error(error: OfferdError) -> str:
    """Shorten an error, which may quote a long value and is repeated for each task or operation that it fails."""
    text, half = str(error), MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"
