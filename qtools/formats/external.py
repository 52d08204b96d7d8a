"""A model too large for one file: the bytes of its graph, which carry the constants of its data file with them."""

import os
from collections.abc import Mapping

from qtools.dtypes import Array


class WithExternalData(bytes):
    constants: Mapping[str, Array]  # by name
    identity: bytes

    @staticmethod
    def of(graph: bytes, constants: Mapping[str, Array]) -> "WithExternalData":
        content = WithExternalData(graph)
        content.constants, content.identity = constants, os.urandom(16)
        return content

    # Equal graphs may have other weights.
    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WithExternalData) and other.identity == self.identity

    def __ne__(self, other: object) -> bool:
        return not self == other


def external_constants(content: object) -> Mapping[str, Array]:
    return content.constants if isinstance(content, WithExternalData) else {}


def total_size(content: bytes) -> int:
    return len(content) + sum(values.nbytes for values in external_constants(content).values())
