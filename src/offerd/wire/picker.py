"""A cache for checking messages and reading some of their fields. Those with one skeleton have them in one place."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from struct import Struct
from typing import Any

from offerd.wire import codec
from offerd.wire.skeletons import Skeletons, Survey

Values = tuple[Any, ...]


class Picker:
    """`names` are two or more of the view's fields, each of bytes or an enum. A repeated one is given as a tuple."""

    def __init__(self, kind: Any, view: Any, *names: str) -> None:
        self._kind, self._view, self._read = kind, view, attrgetter(*names)
        self._fields = [view.DESCRIPTOR.fields_by_name[name] for name in names]
        self._cutters: Skeletons[Callable[[bytes], Values]] = Skeletons()

    def pick(self, data: bytes) -> tuple[bytes, Values]:
        """What `codec.check` makes of it, and the values."""
        if cut := self._cutters.find(data):
            return data, cut(data)
        message = self._view.FromString(checked := codec.check(self._kind, data))
        values = tuple([it if type(it) in (bytes, int) else tuple(it[:]) for it in self._read(message)])
        if checked == data and self._cutters.wants(data):
            survey = Survey(self._kind.DESCRIPTOR, data)
            self._cutters.add(survey, self._cutter(survey, values))
        return checked, values

    def _cutter(self, survey: Survey, values: Values) -> Callable[[bytes], Values]:
        """An enum is part of the skeleton, and so is the absence of a field: those stay as in `values`."""
        wanted = {it.number for it in self._fields if not it.enum_type}
        layout, end, numbers = "<", 0, []
        for number, start, stop in survey.spans:
            if number in wanted:
                layout, end = f"{layout}{start - end}x{stop - start}s", stop
                numbers.append(number)
        places: list[int | slice] = []
        for at, field in enumerate(self._fields, len(numbers)):
            first = numbers.index(field.number) if field.number in numbers else at
            is_list = field.is_repeated and first != at
            places.append(slice(first, first + numbers.count(field.number)) if is_list else first)
        unpack, in_order = Struct(layout).unpack_from, itemgetter(*places)
        return lambda data: in_order(unpack(data) + values)
