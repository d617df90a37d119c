"""The sockets that a daemon accepts or dials by itself, and then gives to the event loop."""

import socket


class TcpSocket(socket.socket):
    """uvloop asks several times for a socket's family and type, and `socket.socket` makes an enum for each answer.

    The plain `socket.SocketType` will not do. uvloop closes that twice, and the second time may hit a file that another
    thread has just opened.
    """

    __slots__ = ()

    family = socket.AF_INET
    type = socket.SOCK_STREAM
