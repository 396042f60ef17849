"""The commands that an error suggests: the user's own, plus the flags that resolve the error."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from ckptconv.errors import CkptconvError, Suggestion, redact_argument, split_error
from ckptconv.storage import system

PROGRAM = "ckptconv"
_REPEATABLE = ("--include", "--exclude", "--rename", "--set", "--copy")
# The Python arguments whose flags are not simply named after them.
_FLAG_BY_ARGUMENT = {"settings": "--set", "sync": "--no-sync"}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CommandLine:
    """A command as the user gave it."""

    words: Sequence[str]  # the program, the command and its positional arguments
    options: Sequence[tuple[str, str | None]] = ()  # each flag with its value; a switch has none
    known_flags: Collection[str] = ()  # every flag that this command has

    def complete(self, error: CkptconvError) -> CkptconvError:
        """Return the error with a full command line for each suggestion that applies here."""
        problem, suggestions = split_error(error)
        if not suggestions:
            return error
        completed = [
            replace(suggestion, command=self.apply_suggestion(suggestion))
            for suggestion in suggestions
            if suggestion.instead or self._accepts_flags(suggestion)
        ]
        return type(error)(problem, completed)

    def apply_suggestion(self, suggestion: Suggestion) -> str:
        """Return the command line with a suggestion applied, quoted for this system's shell."""
        words = list(suggestion.instead or self.words)
        for flag, value in () if suggestion.instead else self.options:
            if not _is_replaced(flag, value, suggestion):
                words += [flag] if value is None else [flag, value]
        return system.format_command_line(map(redact_argument, [*words, *suggestion.flags]))

    def _accepts_flags(self, suggestion: Suggestion) -> bool:
        return all(word in self.known_flags for word in suggestion.flags if word.startswith("--"))


def name_flag(keyword: str) -> str:
    """Return the flag that stands for a keyword argument."""
    return _FLAG_BY_ARGUMENT.get(keyword, f"--{keyword.replace('_', '-')}")


def _is_replaced(flag: str, value: str | None, suggestion: Suggestion) -> bool:
    """Return whether a suggestion removes this option or gives it another value."""
    if flag in suggestion.without or f"{flag} {value}" in suggestion.without:
        return True
    if flag == "--set":
        key = str(value).partition("=")[0]
        return any(word.startswith(f"{key}=") for word in suggestion.flags)
    return flag in suggestion.flags and flag not in _REPEATABLE


def suggests_commands(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public function so that its errors suggest the equivalent command lines."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except CkptconvError as error:
            completed = _make_command_line(function, arguments, keywords).complete(error)
            if completed is error:
                raise
            raise completed from None

    return call


def _make_command_line(
    function: Callable[..., object], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> CommandLine:
    signature = inspect.signature(function)
    given = signature.bind(*arguments, **keywords).arguments
    words = [PROGRAM, function.__name__.replace("_", "-")]
    options: list[tuple[str, str | None]] = []
    known_flags = []
    for name, parameter in signature.parameters.items():
        value = given.get(name, parameter.default)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            words.append(str(value))
            continue
        flag = name_flag(name)
        known_flags.append(flag)
        if value != parameter.default and not callable(value):
            options += [(flag, text) for text in _iter_flag_values(value)]
    return CommandLine(words, options, known_flags)


def _iter_flag_values(argument: object) -> Iterator[str | None]:
    """Yield one value for each occurrence of the argument's flag, or None for a switch."""
    if isinstance(argument, bool):
        yield None
    elif isinstance(argument, Mapping):
        yield from (f"{key}={value}" for key, value in argument.items())
    elif isinstance(argument, list | tuple):
        yield from map(str, argument)
    else:
        yield str(argument)
