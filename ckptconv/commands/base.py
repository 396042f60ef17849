"""--base: a folder, a weights file or a Hub id. Only what is needed of it is read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache

from ckptconv.core.model import Base
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UsageError
from ckptconv.hf import files as hf_files
from ckptconv.hf.files import assets_in
from ckptconv.readers import detect, huggingface
from ckptconv.storage.locate import PathLike, is_url, locate
from ckptconv.storage.tree import File, Store


def open_base(given: PathLike) -> tuple[Base, Store]:
    text = os.fspath(given)
    is_name = not is_url(text) and not os.path.lexists(os.path.expanduser(text))
    is_on_hub = is_name and hf_files.is_hub_id(text.partition("@")[0])
    place = locate(f"hf://{text}" if is_on_hub else text)
    folder = place.parent if isinstance(place, File) else place
    opener = huggingface.find(folder if place.name.endswith("config.json") else place)
    if isinstance(place, File) and not opener and detect.is_weights_name(place.name):
        opener = lambda: detect.read(place)  # noqa: E731
    assets = {n: a for n, a in assets_in(folder).items() if n != hf_files.ADAPTER_CONFIG}
    if not assets and not opener:
        raise UsageError(
            f"--base {text} has neither a config.json nor weights. Pass the model's own folder."
        )

    @cache
    def tensors() -> Mapping[str, Tensor]:
        checkpoint = opener() if opener else None
        if not checkpoint or checkpoint.format == "peft":
            return {}
        return next(iter(checkpoint.models.values()))().tensors

    hub_id = (
        text.removeprefix("hf://").partition("@")[0]
        if is_on_hub or text.startswith("hf://")
        else None
    )
    return Base(text, assets, tensors, hub_id if hf_files.is_hub_id(hub_id) else None), place.store
