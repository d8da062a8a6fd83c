"""The HTTP/2 client takes only a whole 200 for an answer."""

import socket
import unittest

from .client import is_open
from .http2 import DATA, END_HEADERS, END_STREAM, HEADERS, RST_STREAM, SETTINGS, frame, is_answered
from .samples import SMALL

OK = frame(HEADERS, END_HEADERS, 1, b"\x88")
NOT_FOUND = frame(HEADERS, END_HEADERS, 1, b"\x8d")
BODY = frame(DATA, END_STREAM, 1, b"x" * SMALL.reply_size)


class Client(unittest.TestCase):
    def test_only_the_right_reply_counts(self) -> None:
        for reply, expected in [
            (OK + BODY, True),
            (NOT_FOUND + BODY, False),
            (OK + frame(DATA, END_STREAM, 1, b"short"), False),
            (OK + frame(RST_STREAM, 0, 1, bytes(4)), False),
        ]:
            client, server = socket.socketpair()
            with client, server:
                server.sendall(frame(SETTINGS, 0, 0) + reply)
                self.assertEqual(is_answered(client, SMALL), expected)

    def test_a_late_frame_does_not_hide_whether_a_connection_is_open(self) -> None:
        client, server = socket.socketpair()
        with client:
            with server:
                server.sendall(frame(SETTINGS, 0, 0))
                self.assertTrue(is_open(client))
                server.sendall(frame(SETTINGS, 0, 0))
            self.assertFalse(is_open(client))
