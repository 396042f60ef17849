"""The keys of a config that transformers 4 reads and version 5 no longer writes.

Run as a script by a Python that has version 4, this prints each type's default config.
"""

import json
import logging
import subprocess
from contextlib import suppress

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

_MARKED_SCALING = {"rope_type": "linear", "factor": 7.25}


def defaults_in(pythons):
    """Each model type's default config in version 4, merged over these interpreters."""
    defaults = {}
    for python in pythons:
        printed = subprocess.check_output([python, "-I", __file__], stderr=subprocess.DEVNULL)
        for model_type, config in json.loads(printed).items():
            defaults[model_type] = config | defaults.get(model_type, {})
    return defaults


def old_keys(config, old_default):
    """Each key that only version 4 has, with the paths at which version 5 keeps its value.

    They are found by giving version 5 the old key with a marked value, and seeing where it lands.
    """
    default = config.to_dict()
    found = {}
    for key, value in old_default.items():
        if key in default or key.startswith("_"):
            continue
        paths = _landing_places(type(config), key, value)
        if not paths and key in (default.get("rope_parameters") or {}):
            paths = [f"rope_parameters.{key}"]  # whose default takes no notice of the old key
        was_flat = "text_config" not in old_default
        if not paths and was_flat and key in (default.get("text_config") or {}):
            paths = [f"text_config.{key}"]
        if paths:
            found[key] = paths
    return dict(sorted(found.items()))


def _landing_places(config_class, key, old_value):
    if key == "rope_scaling":
        given, mark = dict(_MARKED_SCALING), _MARKED_SCALING["factor"]
    elif type(old_value) is int:
        given = mark = 14 * max(1, old_value) * 1009
    elif type(old_value) is float:
        given = mark = 0.4375 if old_value <= 1 else 7654321.0
    else:
        return []
    paths = []
    with suppress(Exception):
        paths = list(_paths_to(mark, config_class(**{key: given}).to_dict()))
    if key == "rope_scaling":
        paths = [path.removesuffix(".factor") for path in paths]
    paths = [path for path in paths if path.rpartition(".")[0] or path != key]
    # A size also turns up in the fields that are worked out from it.
    same_name = [path for path in paths if path.endswith(f".{key}")]
    return sorted(same_name or paths)


def _paths_to(mark, config):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from (f"{key}.{path}" for path in _paths_to(mark, value))
        elif type(value) in (int, float) and value == mark:
            yield str(key)


def _with_its_parts(config):
    """A part may have no model type of its own in version 4, and have one in version 5."""
    yield config
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            yield from _with_its_parts(part)


def _print_defaults():
    logging.disable(logging.ERROR)
    configs = {}
    for model_type in CONFIG_MAPPING_NAMES:
        with suppress(Exception):
            configs[model_type] = transformers.AutoConfig.for_model(model_type)
    for whole in list(configs.values()):
        for part in _with_its_parts(whole):
            configs.setdefault(part.model_type, part)

    common = transformers.PretrainedConfig().to_dict()
    defaults = {
        model_type: {key: value for key, value in config.to_dict().items() if key not in common}
        for model_type, config in configs.items()
    }
    print(json.dumps(defaults, default=str))


if __name__ == "__main__":
    _print_defaults()
