"""An op: the contract of a kernel that is called by shape, and how a call is dispatched."""

from msgspec import Struct


class Op(Struct, frozen=True):
    name: str
