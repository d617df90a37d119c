"""The one error of this layer."""


class WireError(ValueError):
    """Bytes that are not the message that they should be. The text names the cause."""
