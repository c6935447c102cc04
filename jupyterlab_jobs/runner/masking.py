"""Hides secrets in what a job prints and shows."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

_MASK = "********"


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, since one secret may hold another. repr() is how a cell's value shows one.
        forms = {form for secret in secrets if secret for form in (secret, repr(secret)[1:-1])}
        self._texts = sorted(forms, key=len, reverse=True)
        self._bytes = [os.fsencode(text) for text in self._texts]
        self._held: dict[str, bytes] = {}

    def stream(self, name: str, data: bytes) -> bytes:
        """Mask a stream's next bytes. An end that may begin a secret waits for what follows."""
        if not self._bytes:
            return data
        data = self._held.get(name, b"") + data
        for secret in self._bytes:
            data = data.replace(secret, _MASK.encode())
        first = max(0, len(data) - len(self._bytes[0]) + 1)
        for at in range(first, len(data) + 1):
            if any(secret.startswith(data[at:]) for secret in self._bytes):
                break
        self._held[name] = data[at:]
        return data[:at]

    def release(self, name: str) -> bytes:
        return self._held.pop(name, b"")

    def json(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._texts:
                value = value.replace(secret, _MASK)
        elif self._texts and isinstance(value, list):
            return [self.json(item) for item in value]
        elif self._texts and isinstance(value, dict):
            return {key: self.json(item) for key, item in value.items()}
        return value
