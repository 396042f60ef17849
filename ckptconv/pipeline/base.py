"""--base: a folder, a weights file or a Hub id. Only what is needed of it is read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial

from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import CkptconvError, UsageError, extended
from ckptconv.hf import files as hf_files
from ckptconv.hf.config import Config, config_in
from ckptconv.patterns import Pattern
from ckptconv.pipeline.archives import opened_if_packed
from ckptconv.readers import detect, huggingface
from ckptconv.readers.fsdp import hf_shards
from ckptconv.readers.reader import Opener
from ckptconv.storage.locate import PathLike, as_shown, is_url
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File, Folder

_HUB = "hf://"
_NAME_WITHOUT_AN_OWNER = Pattern("[A-Za-z0-9][A-Za-z0-9-]*")  # such as gpt2 or t5-small


def open_base(given: PathLike | None, session: ReadSession) -> Base | None:
    if not given:
        return None
    label = as_shown(given)
    place = opened_if_packed(_locate(os.fspath(given), session), session)
    folder = place.parent if isinstance(place, File) else place

    assets = hf_files.assets_in(folder) | hf_files.sentence_modules(folder)
    assets.pop(hf_files.ADAPTER_CONFIG, None)
    opener = _opener_of_weights(place, folder)
    if not assets and not opener:
        raise UsageError(
            f"--base {label} has neither a config.json nor weights. Pass the model's own folder."
        )
    path = folder.path if assets else place.path
    return Base(label, path, assets, cache(partial(_tensors, opener)), _hub_id(label))


def warnings_of_another_type(base: Base, models: Iterable[Model]) -> Iterator[str]:
    """A model's own config comes first, so nothing else would show that the base is wrong."""
    theirs = config_in(base.assets)
    if theirs is None:
        return
    for model in models:
        own = config_in(model.assets)
        if own and _types_in(own).isdisjoint(_types_in(theirs)):
            yield (
                f"{model.label} keeps its own config, of the type {own.model_type[:60]}, and "
                f"--base {base.label} is of the type {theirs.model_type[:60]}. Check that it is "
                "the model that training started from."
            )


def _types_in(config: Config) -> set[str]:
    return {config.model_type, config.text.model_type}


def _locate(given: str, session: ReadSession) -> File | Folder:
    if not _is_hub_name(given):
        return session.locate(given)
    try:
        return session.locate(_HUB + given)
    except CkptconvError as error:
        raise extended(error, f"There is no folder {given} here either.") from error


def _is_hub_name(text: str) -> bool:
    """Whether this is name or org/name, perhaps @revision, and no local path is spelt the same."""
    if is_url(text) or os.path.lexists(os.path.expanduser(text)):
        return False
    name = text.partition("@")[0]
    return hf_files.is_hub_id(name) or bool(_NAME_WITHOUT_AN_OWNER.fullmatch(name))


def _hub_id(given: str) -> str | None:
    if not given.startswith(_HUB) and not _is_hub_name(given):
        return None
    name = re.sub(f"^{_HUB}(models/)?", "", given).partition("@")[0]
    return name if hf_files.is_hub_id(name) or _NAME_WITHOUT_AN_OWNER.fullmatch(name) else None


def _opener_of_weights(place: File | Folder, folder: Folder) -> Opener | None:
    if isinstance(place, Folder) or place.name.endswith(hf_files.CONFIG):
        return huggingface.find(folder) or hf_shards.find(folder)
    if opener := huggingface.find(place):
        return opener
    return partial(detect.read, place) if detect.may_be_a_model(place) else None


def _tensors(opener: Opener | None) -> Mapping[str, Tensor]:
    """The base's weights. There are none where it has only a config, or only an adapter."""
    if opener is None:
        return {}
    checkpoint = opener()
    if checkpoint.format == "peft":
        return {}
    load_first = next(iter(checkpoint.model_loaders.values()))
    return load_first().tensors
