"""Compares two checkpoints, once the source is in the form of the output.

The source is A and the output is B, unless no flag says so and only A can be an output.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptconv.commands.diff import conversion, settings
from ckptconv.commands.diff.conversion import Recipe
from ckptconv.commands.diff.results import Comparison
from ckptconv.commands.diff.sides import Side, load_side, match_models, warn_unused_model
from ckptconv.commands.diff.tensors import Pairing, compare_tensors, pair_tensors
from ckptconv.engine.difference import Tolerance
from ckptconv.engine.progress import Progress
from ckptconv.errors import CkptconvError, UnsupportedError, UsageError, split_error
from ckptconv.hf import files as hf_files
from ckptconv.pipeline.accounting import summarize_omissions
from ckptconv.pipeline.opening import Input
from ckptconv.warning_kinds import Warn, WarningText, make_no_effect_warning
from ckptconv.writers.formats import GGUF, HF


def compare_checkpoints(
    sources: list[Input],
    arguments: Mapping[str, Any],
    tolerance: Tolerance,
    progress: Progress | None,
) -> Comparison:
    """Compare the settings and the tensors of two inputs. `arguments` are those of `diff`."""
    source, wanted = sources[0], arguments["model"]
    output = load_side(sources[1], wanted)
    recipe = conversion.parse_recipe(arguments, output)
    is_reversed = False
    if not recipe.changes_tensors and _is_output_of(first := load_side(source, wanted), output):
        source, output, is_reversed = output.source, first, True
        recipe = conversion.parse_recipe(arguments, output)

    comparer = _Comparer(source, output, recipe, tolerance, arguments["tensors_only"])
    forms, refusal = comparer.list_forms()
    findings = comparer.compare_settings(forms)
    try:
        form, output, pairing = min(map(comparer.pair, forms), key=lambda one: one[2].unpaired)
    except UsageError as error:
        raise refusal or error from None
    a, b = (pairing.second, pairing.first) if is_reversed else (pairing.first, pairing.second)
    comparison = compare_tensors(a, b, tolerance, source.session, progress)
    source.session.finish()

    if is_reversed:
        findings.differences = [replace(one, a=one.b, b=one.a) for one in findings.differences]
    comparison.differences[:0] = findings.differences
    comparison.not_compared = findings.not_compared
    if refusal:
        comparer.report_refusal(refusal, comparison)
    if form.first.needs_config and pairing.unpaired:
        comparison.warnings.append(Warn.COMPARED_WITHOUT_CONFIG(model=form.first.label))
    for side in (output, form) if is_reversed else (form, output):
        _record_omissions(side, comparison)
    if not recipe.options.with_value:
        comparison.warnings += warn_unused_model(sources, wanted)
    comparison.warnings += _warn_unused_policy_flags(recipe, form)
    return comparison


def _is_output_of(first: Side, second: Side) -> bool:
    """Return whether the first side is in a form that only the second can be brought to."""
    a, b = first.first, second.first
    if a.gguf_fields is not None:
        return b.gguf_fields is None
    if a.policy_folder:
        return bool(b.load_policy or second.source.checkpoint.policies)
    return b.needs_config and conversion.find_format(first) is HF


@dataclass(frozen=True)
class _Comparer:
    """A source, and the output that may have been made from it."""

    source: Input
    output: Side
    recipe: Recipe
    tolerance: Tolerance
    is_tensors_only: bool

    @property
    def must_convert(self) -> bool:
        """Whether the source as it is cannot show that the output is its conversion."""
        return self.recipe.changes_tensors or self._is_gguf

    @property
    def _is_gguf(self) -> bool:
        return self.recipe.options.layout.format is GGUF

    def list_forms(self) -> tuple[list[Side], CkptconvError | None]:
        """Return the forms of the source that the output may have, and any refusal to convert."""
        source, recipe, output = self.source, self.recipe, self.output
        if output.first.policy_folder and self._can_be_extracted():
            return [conversion.extract_side(source, recipe, output)], None
        forms = [] if recipe.changes_tensors else [load_side(source, recipe.wanted)]
        if forms and not self._is_worth_converting(forms[0]):
            return forms, None
        try:
            converted = conversion.convert_side(source, recipe, output)
        except (UsageError, UnsupportedError) as refusal:
            return [self._load_with_any_base()], refusal
        return [converted] if self.must_convert else [*forms, converted], None

    def report_refusal(self, refusal: CkptconvError, comparison: Comparison) -> None:
        """Warn that the source was compared as it is. Raise if that has shown nothing."""
        if self.recipe.changes_tensors and not comparison.compared:
            raise refusal
        if comparison.differences:
            problem, suggestions = split_error(refusal)
            advice = [f"{fix.purpose} {fix.line}" for fix in suggestions[:1]]
            why = " ".join([problem, *advice])
            comparison.warnings.append(Warn.COMPARED_AS_IT_IS(model=self.source.label, problem=why))
        elif self.must_convert:
            raise refusal

    def _load_with_any_base(self) -> Side:
        """Load the source, with a config if its names need one and the base's suits it."""
        recipe = self.recipe
        base = recipe.base or conversion.lend_base(recipe, self.output)
        try:
            return load_side(self.source, recipe.wanted, base)
        except (UsageError, UnsupportedError):
            return load_side(self.source, recipe.wanted)

    def _can_be_extracted(self) -> bool:
        model = load_side(self.source, self.recipe.wanted).first
        runs_code = self.recipe.policy_options.runs_code
        is_policy = bool(model.load_policy or self.source.checkpoint.policies or runs_code)
        return is_policy and not model.policy_folder

    def _is_worth_converting(self, side: Side) -> bool:
        """Return whether `convert` with no flags may bring a side closer to the output."""
        if self._is_gguf:
            has_config = hf_files.has_model_type(side.first.assets)
            return has_config and not self.is_tensors_only
        if self.recipe.options.layout.format is not HF:
            return False
        _, _, pairing = self.pair(side)
        return bool(pairing.unpaired or self.compare_settings([side]).differences)

    def pair(self, form: Side) -> tuple[Side, Side, Pairing]:
        """Pair a form's tensors with the output's. Return both sides too, as they are compared."""
        output = self.output
        if output.first.gguf_fields is not None and form.first.gguf_fields is None:
            form, output = _align_with_gguf(form, output)
        has_side_files = self.recipe.options.layout.format is HF
        return form, output, pair_tensors(form, output, has_side_files)

    def compare_settings(self, forms: list[Side]) -> Comparison:
        if self.is_tensors_only:
            return Comparison()
        return settings.compare_sides(forms, self.output, self.recipe, self.tolerance.is_exact)


def _align_with_gguf(form: Side, output: Side) -> tuple[Side, Side]:
    """Give a checkpoint the names of a GGUF file, by that file's header alone."""
    from ckptconv.gguf.pairing import align_with_gguf  # needs the gguf extra, as reading did

    (match, *_) = match_models(form, output)
    if match.prefix or match.first is None or match.second is None:
        return form, output
    model, file = align_with_gguf(form.first, output.first)
    return replace(form, models={match.first: model}), replace(output, models={match.second: file})


def _record_omissions(side: Side, comparison: Comparison) -> None:
    account = summarize_omissions(side.source, side.models, side.kept)
    comparison.left_out += account.left_out
    comparison.warnings += side.warnings
    for model in side.models.values():
        comparison.warnings += model.history.warnings
    comparison.warnings += account.warnings


def _warn_unused_policy_flags(recipe: Recipe, form: Side) -> list[WarningText]:
    options = recipe.policy_options
    given = {"--set": options.settings, "--code": options.code, "--trust": options.trust}
    why = "no policy is extracted, and --actions is not given"
    unused = [] if form.is_extracted else [flag for flag in given if given[flag]]
    return [make_no_effect_warning(flag, why) for flag in unused]
