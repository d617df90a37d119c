"""The one error of this layer."""


class WireError(ValueError):
    """Some bytes are not the message that they should be. The text names the cause."""
