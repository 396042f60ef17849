"""Where an output goes. It is staged first, so that it appears whole or not at all."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ckptconv.errors import OutputError, UsageError, listing

_WEIGHTS = r"[^/]*\.(safetensors|bin|pt|pth|ckpt)"
_KEYSTONE = re.compile(rf"(?!.*-of-[0-9]+\.){_WEIGHTS}|.*\.index\.json|policy\.json")
# Only the names that we or save_pretrained write. An epoch3.pt is somebody's own.
_HOLDS_A_MODEL = re.compile(
    r"((pytorch_|adapter_)?model(-[0-9]+-of-[0-9]+)?|value_head)\.(safetensors|bin)(\.index\.json)?"
    r"|policy\.json"
)
_GOES_WITH_A_MODEL = re.compile(
    r"README\.md|policy\.(py|onnx|pt2)|(merges|vocab)\.txt|[\w-]+\.(jinja|tiktoken|spm)"
    r"|((adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config|tokenizer|vocab|tekken"
    r"|special_tokens_map|added_tokens|chat_template|normalizer)\.json"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm)\.model"
)
_LITTER = re.compile(r"(.*/)?(__pycache__/policy\.[\w-]+\.pyc|\.DS_Store|\._[^/]*)")


def is_litter(name: str) -> bool:
    return bool(_LITTER.fullmatch(name))


def is_keystone(name: str) -> bool:
    """Whether a loader starts from this file. It is the first to go and the last to come."""
    return bool(_KEYSTONE.fullmatch(posixpath.basename(name)))


def is_weights(name: str) -> bool:
    return bool(_HOLDS_A_MODEL.fullmatch(posixpath.basename(name)))


@dataclass(frozen=True)
class Rules:
    force: bool = False
    sync: bool = True
    # Write among what the folder holds, replacing only these files, as zero_to_fp32.py does.
    replaces_only: re.Pattern[str] | None = None


class Stage(ABC):
    """Hands out local paths to write to. It can be sent to another machine."""

    sync: bool

    @abstractmethod
    def file(self, name: str) -> AbstractContextManager[str]:
        """The file counts as written when the block ends without an error."""


class Destination(ABC):
    """A folder, or one file, whose planned name is then ""."""

    label: str
    path: str  # absolute, or a URL

    @abstractmethod
    def existing(self) -> list[str]:
        """The files that are there now, by relative name."""

    @abstractmethod
    def contains(self, path: str) -> bool:
        """Whether `path` is this destination or lies inside it."""

    @abstractmethod
    def check_room(self, sizes: Mapping[str, int]) -> None: ...

    @abstractmethod
    def staged(self, names: list[str], rules: Rules) -> AbstractContextManager[Stage]:
        """Publishes `names` when the block ends without an error, and cleans up either way."""

    @abstractmethod
    def remove(self) -> None: ...

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other watchers out of this folder, where there are locks to do it with."""
        yield

    def check_replaceable(self, names: list[str], rules: Rules, inputs: Iterable[str]) -> None:
        if rules.replaces_only:
            return
        existing = self.existing()
        if existing and any(map(self.contains, inputs)):
            raise UsageError(
                f"{self.label} is the input or holds it, and inputs are never replaced. "
                "Choose another destination."
            )
        if not existing:
            return
        if (existing == [""]) != (names == [""]):
            found, wanted = ("file", "folder") if existing == [""] else ("folder", "file")
            raise UsageError(
                f"{self.label} is a {found}, and the output is a {wanted}. Choose another name."
            )
        if strangers := _strangers(existing):
            raise UsageError(
                f"{self.label} exists and holds files that are not a model's "
                f"({listing(strangers, 3)}), which even --force never removes. "
                "Choose another destination."
            )
        if not rules.force:
            raise self.exists_error()

    def exists_error(self) -> UsageError:
        return UsageError(f"{self.label} already exists. Pass --force to replace it.")

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"{self.label} could not be written: {error.strerror or error}. "
                "Check the free space and the permissions there, and try again."
            ) from error


def _strangers(names: list[str]) -> list[str]:
    """A lone README.md or config.json is somebody's own file: only weights make a model."""
    if names == [""]:
        return []
    if not any(map(is_weights, names)):
        return names
    own = (name for name in names if not is_weights(name) and not is_litter(name))
    return [name for name in own if not _GOES_WITH_A_MODEL.fullmatch(posixpath.basename(name))]
