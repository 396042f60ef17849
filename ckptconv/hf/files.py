"""The file names of the Hugging Face layout."""

import re
from collections.abc import Mapping

from ckptconv.errors import CkptconvError
from ckptconv.formats.text import read_json
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import Folder

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
VALUE_HEAD = "value_head.safetensors"
VERL_LORA = "lora_train_meta.json"

# What from_pretrained reads beside the weights. Code is never copied.
ASSET = re.compile(
    r"(config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map"
    r"|added_tokens|vocab|chat_template|preprocessor_config|processor_config|normalizer|tekken"
    r"|video_preprocessor_config)\.json|(merges|vocab)\.txt|chat_template\.jinja"
    r"|(tokenizer|spiece|sentencepiece|sentencepiece\.bpe|spm)\.model|\w+\.(tiktoken|spm)"
    r"|additional_chat_templates/[\w-]+\.jinja"
)
WEIGHTS = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model|pytorch_model_fsdp)"
    r"(-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6}))?\.(?P<suffix>safetensors|bin)"
    r"(?P<index>\.index\.json)?"
)
# The weights files that we or save_pretrained write, and those of them that a loader starts from.
SAVED_WEIGHTS = re.compile(
    r"((pytorch_|adapter_)?model(-[0-9]+-of-[0-9]+)?|value_head)\.(safetensors|bin)(\.index\.json)?"
)
ENTRY_POINT = re.compile(r"(pytorch_|adapter_)?model\.(safetensors|bin)(\.index\.json)?")
# The same model for another framework or in another container, where publishers and verl put it.
OTHER_COPY = re.compile(
    rf"((actor|critic)/)?((model/)?huggingface/|lora_adapter/)?({WEIGHTS.pattern})"
    r"|(tf_model\.h5|flax_model\.msgpack|rust_model\.ot|(model|policy)\.onnx|[\w-]+\.tflite)"
    r"|(onnx|openvino|coreml)/.*"
)
# What the Trainer and accelerate save for each process.
PER_RANK_STATE = re.compile(
    r"(rng_state_[0-9]+\.pth|random_states_[0-9]+\.pkl|optimizer_[0-9]+/.*)"
)
VALUE_HEAD_TENSORS = ("v_head.summary.weight", "v_head.summary.bias")


def is_hub_id(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value, re.ASCII))


def has_model_type(assets: Mapping[str, Source]) -> bool:
    """Whether there is a config of transformers'. One that cannot be read is taken to be."""
    if CONFIG not in assets:
        return False
    try:
        return isinstance(read_json(assets[CONFIG]).get("model_type"), str)
    except CkptconvError:
        return True  # whatever needs the config will say what is wrong with it


def assets_in(*folders: Folder | None) -> dict[str, Source]:
    """Where two folders have a file, the earlier one wins."""
    assets: dict[str, Source] = {}
    for folder in filter(None, folders):
        files = dict(folder.files)
        if templates := folder.folders.get("additional_chat_templates"):
            files |= {f"{templates.name}/{name}": file for name, file in templates.files.items()}
        wanted = {n: f for n, f in files.items() if ASSET.fullmatch(n) or n == VERL_LORA}
        assets = wanted | assets
    return assets
