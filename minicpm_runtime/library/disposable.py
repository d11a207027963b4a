"""The base class of objects that `dispose`, or leaving a `with` block, frees early."""

from abc import ABC, abstractmethod
from typing import Self


class Disposable(ABC):
    @abstractmethod
    def dispose(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.dispose()
