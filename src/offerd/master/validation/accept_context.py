"""What the operations of one ACCEPT have in common."""

from dataclasses import dataclass

from offerd.allocator import Acceptance
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.model.errors import OfferdError

MAX_ERROR_LENGTH = 2000


class InvalidOffersError(OfferdError):
    """The offers of an ACCEPT cannot be used, or can be no longer."""


@dataclass(slots=True)
class AcceptContext:
    master: Master
    framework: Framework
    agent: Agent
    role: str
    acceptance: Acceptance
    is_cancelled: bool = False
    owes_checkpoint: bool = False  # See `operations.send_checkpoint`.

    def require_offers(self) -> None:
        """Call it in the step that uses the acceptance."""
        if self.is_cancelled:
            raise InvalidOffersError("The agent or the framework changed while the ACCEPT was being carried out")


def brief(error: OfferdError) -> str:
    """An error may quote a long value of the call, and is repeated for each task or operation that it fails."""
    text, half = str(error), MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"
