"""Compares what decides two sides' results besides their tensors."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Any

from ckptconv.commands.diff.conversion import Recipe, lend_base
from ckptconv.commands.diff.results import Comparison, Difference
from ckptconv.commands.diff.setting_values import Files, Rules, compare_files
from ckptconv.commands.diff.sides import Side, match_models
from ckptconv.core import policy_files
from ckptconv.core.model import Model
from ckptconv.formats.safetensors.header import SOURCE_KEY
from ckptconv.hf.folder import behaviour
from ckptconv.hf.folder.custom_code import list_parent_folders
from ckptconv.writers.formats import HF

Settings = dict[str, Files]  # by part, such as "tokenizer"


def compare_sides(
    forms: Sequence[Side], output: Side, recipe: Recipe, is_exact: bool
) -> Comparison:
    """Compare each part of the output's settings with the form of its source that is closest."""
    findings = Comparison()
    for match in match_models(forms[0], output):
        if match.first is None or match.second is None:
            continue
        original, model = forms[0].models[match.first], output.models[match.second]
        findings.differences += _compare_policy_files(original, model, match.prefix)
        actual = _collect(output, match.second, output, recipe)
        if not actual:
            continue  # it is bare weights
        expected = [_collect_own(form, match.first, output, recipe) for form in forms]
        _add_copied_files(actual, model, expected[-1])
        rules = Rules(has_dtype=is_exact, has_shared_keys_only=_is_foreign_gguf(model))
        for part in dict.fromkeys(part for settings in (*expected, actual) for part in settings):
            if recipe.base is None and all(part not in settings for settings in expected):
                findings.not_compared.append(match.prefix + part)
                continue
            options = [
                compare_files(settings.get(part, {}), actual.get(part, {}), match.prefix, rules)
                for settings in expected
            ]
            closest: list[Difference] = min(options, key=len)
            findings.differences += closest
    # Each of several policies reports the files that they share.
    findings.differences = list(dict.fromkeys(findings.differences))
    return findings


def _collect_own(form: Side, name: str, output: Side, recipe: Recipe) -> Settings:
    """Collect a form's settings, less those that it has borrowed from the output."""
    settings = _collect(form, name, output, recipe)
    if not lend_base(recipe, output):
        return settings
    own = {part for model in form.source.loaded.values() for part in _collect_files(model)}
    return {part: files for part, files in settings.items() if part in own}


def _collect(side: Side, name: str, output: Side, recipe: Recipe) -> Settings:
    """Collect from one model the kind of settings that the output has."""
    if output.first.gguf_fields is not None:
        return _collect_gguf_fields(side.models[name])
    if recipe.options.layout.format is HF:
        return _collect_files(side.models[name])
    is_policy = output.first.policy_folder or output.first.load_policy
    return _collect_policy(side, name) if is_policy else {}


def _collect_files(model: Model) -> Settings:
    settings: Settings = {}
    for path, file in behaviour.list_deciding_files(model).items():
        settings.setdefault(behaviour.get_part(path), {})[path] = file
    return settings


def _add_copied_files(actual: Settings, model: Model, expected: Settings) -> None:
    """Add the output's files that no loader reads, but that --copy would have written."""
    for folder in list_parent_folders(model.assets)[:1]:
        for path in expected.get(behaviour.OTHER_FILES, ()):
            if file := folder.find_file(path):
                actual.setdefault(behaviour.OTHER_FILES, {})[path] = file


def _collect_gguf_fields(model: Model) -> Settings:
    from ckptconv.gguf.pairing import list_settings  # needs the gguf extra, as reading did

    fields: dict[str, dict[str, Any]] = {}
    for key, value in list_settings(model).items():
        part = "tokenizer" if key.startswith("tokenizer.") else "config"
        fields.setdefault(part, {})[key] = value
    return {part: {"header": values} for part, values in fields.items()}


def _is_foreign_gguf(model: Model) -> bool:
    return model.gguf_fields is not None and SOURCE_KEY not in model.gguf_fields


def _collect_policy(side: Side, name: str) -> Settings:
    from ckptconv.policy import behaviour as policy_behaviour  # this imports NumPy

    model = side.models[name]
    described = None
    if name in side.programs:
        described = policy_behaviour.describe_program(side.programs[name])
    elif model.load_policy or model.policy_folder:
        described = policy_behaviour.describe_model(model)
    return {"policy": {policy_files.MANIFEST: described}} if described else {}


def _compare_policy_files(first: Model, second: Model, prefix: str) -> list[Difference]:
    """List the files that were changed after a policy folder was written, unless on both sides."""
    a, b = _describe_changed_files(first), _describe_changed_files(second)
    paths = {name: posixpath.normpath(prefix + name) for name in a | b}
    return [
        Difference(path, "setting", a.get(name, "as written"), b.get(name, "as written"))
        for name, path in paths.items()
        if a.get(name) != b.get(name)
    ]


def _describe_changed_files(model: Model) -> dict[str, str]:
    if not model.policy_folder:
        return {}
    from ckptconv.policy.folder import loading, verification  # these import NumPy

    return verification.describe_changed_files(model, loading.read_spec(model))
