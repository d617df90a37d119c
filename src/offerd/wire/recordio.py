"""RecordIO, the framing of event streams: a length in decimal, a newline, and that many bytes."""

from offerd.wire.errors import WireError

MAX_RECORD_BYTES = 1 << 30
MAX_LENGTH_DIGITS = 20


def encode(record: bytes) -> bytes:
    return head(len(record)) + record


def head(size: int) -> bytes:
    return b"%d\n" % size


class Decoder:
    """Takes a stream in pieces of any size, and gives its records."""

    def __init__(self, max_record_bytes: int = MAX_RECORD_BYTES) -> None:
        self._max_record_bytes = max_record_bytes
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        pending, records, start = self._pending, [], 0
        pending += data
        while (newline := pending.find(b"\n", start, start + MAX_LENGTH_DIGITS + 1)) >= 0:
            end = newline + 1 + self._length(pending[start:newline])
            if end > len(pending):
                break
            records.append(bytes(pending[newline + 1 : end]))
            start = end
        else:
            if len(pending) - start > MAX_LENGTH_DIGITS:
                raise WireError("Not RecordIO: a record must start with its length and a newline")
        del pending[:start]
        return records

    def _length(self, digits: bytearray) -> int:
        if not digits.isdigit():
            raise WireError(f"Not RecordIO: expected a record's length, and found {bytes(digits)!r}")
        if (length := int(digits)) > self._max_record_bytes:
            raise WireError(f"A record of {length} bytes is over the limit of {self._max_record_bytes}")
        return length
