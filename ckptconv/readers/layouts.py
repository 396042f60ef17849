"""The table of readers. A new layout is a new row."""

from __future__ import annotations

from ckptconv.readers import gguf_file, huggingface, policy_folder, single_file
from ckptconv.readers.deepspeed import reader as deepspeed
from ckptconv.readers.fsdp import dcp, dtensor, hf_shards
from ckptconv.readers.megatron import reader as megatron
from ckptconv.readers.reader import Opener, Probe
from ckptconv.readers.rllib import new_api, old_api
from ckptconv.readers.sb3 import reader as sb3
from ckptconv.storage.tree import File, Folder

# The first that recognises a place reads it.
READERS = (
    policy_folder.READER,
    sb3.READER,
    new_api.READER,
    old_api.READER,
    deepspeed.READER,
    megatron.READER,
    dtensor.READER,
    dcp.READER,
    huggingface.READER,
    hf_shards.READER,
    gguf_file.READER,
    single_file.READER,
)


def by_name(place: File | Folder) -> Opener | None:
    """A way to open a checkpoint that the names of its files give away."""
    for reader in READERS:
        if opener := reader.by_name(place):
            return opener
    return None


def by_content(file: File) -> Opener | None:
    """A way to open a file, whatever it is called. The checkpoint may turn out to have no model."""
    probe = Probe(file)
    for reader in READERS:
        if opener := reader.by_content(probe):
            return opener
    return None
