"""The adapters that mlx-lm trains."""

from ckptconv.core.left_out import Reason
from ckptconv.frameworks.framework import Framework

FRAMEWORK = Framework(
    package=__name__,
    readers=("reader:find",),
    file_names=r"([0-9]+_)?adapters\.safetensors",
    translator="names:translate",
    tensor_name=r"\.lora_a$",
    skipped_files={r"[0-9]+_adapters\.safetensors": Reason("an earlier save", is_warning=False)},
)
