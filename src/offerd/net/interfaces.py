"""This machine's network interfaces."""

import array
import fcntl
import os
import socket
import struct

MAX_ADDRESSES = 1024
_LIST_ADDRESSES = 0x8912  # SIOCGIFCONF, which unlike SIOCGIFADDR gives an interface's further addresses too.
_LIST = struct.Struct("iP")  # `struct ifconf`
_ENTRY = struct.Struct(f"16s4x4s{struct.calcsize('LLHBBB0L') - 8}x")  # `struct ifreq`, with a name and an address.


def interface_with(ip: str) -> str:
    """The name of the interface that has this IPv4 address, or nothing, as for an address behind NAT."""
    entries = array.array("B", bytes(MAX_ADDRESSES * _ENTRY.size))
    with socket.socket() as asker:
        size, _ = _LIST.unpack(fcntl.ioctl(asker, _LIST_ADDRESSES, _LIST.pack(len(entries), entries.buffer_info()[0])))
    names = (name for name, address in _ENTRY.iter_unpack(entries[:size]) if socket.inet_ntoa(address) == ip)
    return os.fsdecode(next(names, b"").partition(b"\0")[0])
