"""The bytes that a vocabulary's tokens stand for."""

import re
from collections.abc import Callable

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(b for b in range(256) if b not in _VISIBLE)
}
"""Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the others from 256."""


def speller(join: Callable[[list[str]], str]) -> Callable[[str], bytes] | None:
    """Tell from what its decoder does how a vocabulary writes bytes, if it is a known way."""
    if join(["a", "\u0120", "b"]) == "a b":
        return _byte_level
    if join(["a", "\u2581", "b"]) == "a b":
        return _byte_fallback if join(["<0x41>"]) == "A" else _piece
    return None


def _byte_level(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:  # The decoder passes on an added token that is not in its alphabet.
        return token.encode()


def _byte_fallback(token: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
    return bytes.fromhex(byte[1]) if byte else _piece(token)


def _piece(token: str) -> bytes:
    return token.replace("\u2581", " ").encode()
