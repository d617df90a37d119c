"""The REQUEST call, by which a framework asks for slots."""

from offerd.allocator.requests.matching import Matcher
from offerd.allocator.requests.reading import read_requests

__all__ = ["Matcher", "read_requests"]
