"""One table of a scenario, whose errors name the file and the key."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, overload

from offerd.model.errors import InvalidError

T = TypeVar("T")
D = TypeVar("D")

_ONLY_AT_THE_TOP = ("title", "seed", "until")


def suggestion(word: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"It may be one of {', '.join(known)}."


class Section:
    def __init__(self, file: str, table: Mapping[str, Any], path: str = "") -> None:
        self.file, self.table, self._path = file, table, path

    def __contains__(self, key: str) -> bool:
        return key in self.table

    def error(self, key: str, problem: str) -> InvalidError:
        place = ": ".join(filter(None, [self.file, self._path_of(key)]))
        return InvalidError(f"{place}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")

    @contextmanager
    def errors_at(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, InvalidError) as error:
            raise self.error(key, str(error)) from None

    def allow(self, *keys: str) -> "Section":
        for key in self.table:
            if key not in keys:
                if key in _ONLY_AT_THE_TOP and self._path:
                    raise self.error("", f"{key!r} belongs at the top of the file, before the first table")
                raise self.error("", f"unknown key {key!r}. {suggestion(key, keys)}")
        return self

    def need(self, key: str, example: str) -> None:
        if key not in self.table:
            raise self.error("", f"{key!r} is missing. Add it, as in {key} = {example}")

    @overload
    def get(self, key: str, parse: Callable[[str], T]) -> T | None: ...
    @overload
    def get(self, key: str, parse: Callable[[str], T], default: D) -> T | D: ...
    def get(self, key: str, parse: Callable[[str], T], default: object = None) -> object:
        return self.parse(key, self.table[key], parse) if key in self.table else default

    def each(self, key: str, parse: Callable[[str], T]) -> list[T]:
        """Parse each item of a list. One value counts as a list of one."""
        values = self.table.get(key, [])
        return [self.parse(key, value, parse) for value in (values if isinstance(values, list) else [values])]

    def parse(self, key: str, value: object, parse: Callable[[str], T]) -> T:
        if isinstance(value, list | dict):
            raise self.error(key, f"expected one value, not a {'list' if isinstance(value, list) else 'table'}")
        text = str(value).lower() if isinstance(value, bool) else str(value).strip()
        try:
            return parse(text)
        except ValueError as error:
            raise self.error(key, f"{error}, not {text!r}") from None
        except InvalidError as error:
            raise self.error(key, str(error)) from None

    def pairs(self, key: str, parse: Callable[[str], T]) -> T | None:
        """Parse text such as `"cpus:4;mem:2G"`, or the same pairs written as a table."""
        if isinstance(table := self.table.get(key), dict):
            return self.parse(key, ";".join(f"{name}:{value}" for name, value in table.items()), parse)
        return self.get(key, parse)

    def section(self, key: str) -> "Section":
        if not isinstance(table := self.table.get(key, {}), dict):
            raise self.error(key, f"expected a table. Write it as [{self._path_of(key)}], or as {key} = {{ ... }}")
        return Section(self.file, table, self._path_of(key))

    def sections(self, key: str, defaults: Mapping[str, Any] = {}) -> list["Section"]:
        tables, path = self.table.get(key, []), self._path_of(key)
        tables = [tables] if isinstance(tables, dict) else tables
        if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise self.error(key, f"expected tables. Begin each with a line [[{path}]]")
        return [Section(self.file, {**defaults, **it}, f"{path}[{number}]") for number, it in enumerate(tables, 1)]

    def _path_of(self, key: str) -> str:
        return ".".join(filter(None, [self._path, key if key.isprintable() else repr(key)]))
