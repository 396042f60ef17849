"""Config values that remember where they came from, and note how a model's code uses them."""

import operator

# A larger plain number in a sum is more likely a size whose origin was lost than a constant.
LARGEST_CONSTANT = 8


class Notes:
    """What the code that is running now has done with the config. One build has one of these."""

    def __init__(self):
        self.builders = []  # the models whose constructors are running, outermost first
        self.is_paused = False
        self.uses = {}  # (builders, what was done, the field, a detail)

    def add(self, use, field, detail=None):
        if not self.is_paused:
            self.uses[tuple(map(id, self.builders)), use, field, detail] = None


notes = Notes()


def start_notes():
    notes.__init__()
    return notes


class Untraced(int):
    """A number that depends on the config in a way that has no formula, such as a list's length."""


def _is_a_constant(number, symbol):
    if type(number) is not int or not 0 <= number <= LARGEST_CONSTANT:
        return False
    return number != 1 or symbol in "+-"  # nobody writes a factor of 1, so that one was computed


def _arithmetic(function, symbol, swapped=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        value = function(int(left), int(right))
        if not isinstance(other, Size) and not _is_a_constant(other, symbol):
            return Untraced(value)
        formula = f"({formula_of(left)}{symbol}{formula_of(right)})"
        return Size(value, formula, self.fields | getattr(other, "fields", frozenset()))

    return method


def _test(function):
    def method(self, *others):
        for field in self.fields:
            notes.add("tested", field)
        return function(self, *others)

    return method


def _equality(function):
    """A size that is compared with another may call for other layers when the two are equal."""
    tested = _test(function)

    def method(self, other):
        if isinstance(other, Size):
            notes.add("equated", self.formula, int(other))
            notes.add("equated", other.formula, int(self))
        return tested(self, other)

    return method


def formula_of(number):
    return number.formula if isinstance(number, Size) else str(int(number))


class Size(int):
    """A whole number from the config, or one computed from such numbers, with its formula."""

    def __new__(cls, value, formula=None, fields=frozenset()):
        if formula is None:  # a model has called type(size)(...)
            return int(value)
        size = super().__new__(cls, value)
        size.formula = formula
        size.fields = fields or frozenset([formula])
        return size

    def __deepcopy__(self, memo):
        return self

    def __copy__(self):
        return self

    __add__ = _arithmetic(operator.add, "+")
    __radd__ = _arithmetic(operator.add, "+", swapped=True)
    __sub__ = _arithmetic(operator.sub, "-")
    __rsub__ = _arithmetic(operator.sub, "-", swapped=True)
    __mul__ = _arithmetic(operator.mul, "*")
    __rmul__ = _arithmetic(operator.mul, "*", swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv, "/")
    __rfloordiv__ = _arithmetic(operator.floordiv, "/", swapped=True)

    __hash__ = int.__hash__
    __bool__ = _test(int.__bool__)
    __eq__ = _equality(int.__eq__)
    __ne__ = _equality(int.__ne__)
    __lt__ = _test(int.__lt__)
    __le__ = _test(int.__le__)
    __gt__ = _test(int.__gt__)
    __ge__ = _test(int.__ge__)
    __rmod__ = _test(int.__rmod__)


class Word(str):
    """A string from the config. What it is compared with are the other values that it may take."""

    def __new__(cls, value, field=None):
        word = super().__new__(cls, value)
        word.field = field
        return word

    def __deepcopy__(self, memo):
        return self

    __hash__ = str.__hash__

    def __eq__(self, other):
        if type(other) is str:
            notes.add("compared", self.field, other)
        return str.__eq__(self, other)

    def __ne__(self, other):
        return not self == other


def traced(value, field):
    """A config's value, in the form that reports on its use."""
    if type(value) is int:
        return Size(value, field)
    if type(value) is str:
        return Word(value, field)
    if type(value) is list and value and all(type(item) is str for item in value):
        return [Word(item, field) for item in value]
    if type(value) in (list, tuple) and all(type(item) is int for item in value):
        return type(value)(map(Untraced, value))
    return value


def _range(*arguments):
    if len(arguments) == 1 and isinstance(arguments[0], Size):
        (count,) = arguments
        notes.add("counted", count.formula, int(count))
    return range(*arguments)


def _forgetting(function):
    """The larger or smaller of two sizes is not always the same one, so it has no formula."""

    def choose(*arguments, **options):
        chosen = function(*arguments, **options)
        return Untraced(chosen) if isinstance(chosen, Size) else chosen

    return choose


# These are put among the globals of each modeling module, where they shadow Python's own.
BUILTINS = {
    "range": _range,
    "len": lambda sized: Untraced(len(sized)),
    "min": _forgetting(min),
    "max": _forgetting(max),
}
