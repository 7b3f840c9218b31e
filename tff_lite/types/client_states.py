"""The value of a `ClientStatesType`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tff_lite.types.core import ClientStatesType
from tff_lite.types.values import unflatten_as


class ClientStates:
    """Each client's state by id. It is immutable, so a failed round changes nothing.

    It reads like a mapping but is not one, so that tree utilities take it for a single leaf.
    """

    def __init__(
        self, found: ClientStatesType, rows: Mapping[str, Sequence[np.ndarray]] | None = None
    ) -> None:
        self._type = found
        self.rows = rows or {}

    @property
    def type_signature(self) -> ClientStatesType:
        return self._type

    def updated(self, rows: Mapping[str, Sequence[np.ndarray]]) -> "ClientStates":
        return ClientStates(self._type, {**self.rows, **rows})

    def __getitem__(self, client_id: str) -> Any:
        return unflatten_as(self._type.member, self.rows[str(client_id)])

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"ClientStates({len(self)} clients, each {self._type.member})"
