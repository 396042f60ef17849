"""Finding the VecNormalize that a model was trained with, which is a separate, unlabelled file.

The evidence is what the model records of its training, the RL Zoo's config, and each file's space,
last observation, count, time and name. If that is contradictory or inconclusive, the user has to
choose.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice

from ckptconv.core.policy_spec import UnknownStep
from ckptconv.errors import CkptconvError, format_names, suggest_setting
from ckptconv.formats.sniff import detect_kind
from ckptconv.frameworks.sb3.saved_model import SavedModel, get_stem
from ckptconv.frameworks.sb3.statistics import MIN_TOLERANCE, Normalizer, read_statistics
from ckptconv.frameworks.sb3.zoo import ZooConfig
from ckptconv.storage.tree import File, Folder

logger = logging.getLogger(__name__)

CALLBACK_NAME = re.compile(r"(?P<prefix>.*)_(?P<step>[0-9]{1,18})_steps", re.DOTALL)
_PICKLE_NAME = re.compile(r"(?!.*replay_buffer)(.*\.(pkl|pickle|p)|[^.]*(norm|stat)[^.]*)", re.I)
_STEP_IN_NAME = re.compile(r"_([0-9]{1,18})_steps")
_CLASS_SEARCH_BYTES = 256
_PICKLE_END = b"."
_MAX_FILES = 200  # pickles to examine; also the limit for zips and for sub-folders


@dataclass(frozen=True)
class Pairing:
    """The statistics to use, if any, or the reason why the policy cannot be extracted."""

    statistics: Normalizer | None = None
    refusal: UnknownStep | None = None


def get_callback_statistics_name(zip_name: str) -> str | None:
    """Return the name of the statistics file that CheckpointCallback saves with this zip."""
    name = CALLBACK_NAME.fullmatch(get_stem(zip_name))
    return f"{name['prefix']}_vecnormalize_{name['step']}_steps.pkl" if name else None


def find_statistics(model: SavedModel, zoo: ZooConfig | None) -> Pairing:
    from ckptconv.frameworks.sb3 import evidence  # this imports NumPy

    was_normalized = evidence.was_normalized(model)
    if was_normalized is False:
        logger.info("%s: no VecNormalize, since its observations are raw", model.location.label)
        return Pairing()
    search = _Search(model, is_needed=bool(was_normalized))
    callback_name = get_callback_statistics_name(model.location.name)
    if file := model.location.parent.files.get(callback_name or ""):
        return search.check_callback_file(read_statistics(file))
    if zoo and zoo.normalizes and zoo.statistics:
        statistics = read_statistics(zoo.statistics)
        if not search.fits(statistics):
            return search.reject_wrong_space(statistics)
        return _accept(statistics, "the RL Zoo's config says to normalize")
    if zoo and not zoo.normalizes and not was_normalized:
        return Pairing()
    search.is_needed |= bool(zoo)
    return search.search_nearby_files()


@dataclass
class _Search:
    """A search for one model's statistics among the files near it."""

    model: SavedModel
    is_needed: bool  # it is known that training went through a VecNormalize

    def fits(self, statistics: Normalizer) -> bool:
        space = self.model.observation_space
        return space is None or statistics.count_frames(space) is not None

    def search_nearby_files(self) -> Pairing:
        files = list(islice(self._iter_nearby_pickles(), _MAX_FILES + 1))
        if len(files) > _MAX_FILES:
            why = "there are too many pickles around it to look through"
            return _ask_for_statistics(why, files[0])
        candidates = []
        others = []
        for file in filter(_holds_statistics, files):
            owner = self._find_owner_by_name(file)
            statistics = None if owner not in (None, self._stem) else _peek_statistics(file)
            if statistics and not self.fits(statistics):
                if owner:
                    return self.reject_wrong_space(statistics)
            elif statistics and (owner or not self._is_from_other_run(statistics)):
                candidates.append(statistics)
            else:
                others.append(file)
                self.is_needed |= self._is_from_this_run(owner)
        if not candidates:
            return self._handle_no_candidates(others)
        return self._choose_candidate(candidates)

    def _choose_candidate(self, candidates: list[Normalizer]) -> Pairing:
        """Narrow the candidates by each kind of evidence in turn, the strongest first."""
        model = self.model
        kinds_of_evidence: list[Callable[[Normalizer], bool]] = [
            lambda candidate: bool(candidate.matches_last_obs(model)),
            lambda candidate: not candidate.is_ruled_out(model),
            self._reproduces,
            lambda candidate: self._find_owner_by_name(candidate.file) == self._stem,
            lambda candidate: candidate.has_matching_count(model),
            lambda candidate: candidate.file.path.startswith(f"{model.location.parent.path}/"),
        ]
        for has_evidence in kinds_of_evidence:
            candidates = list(filter(has_evidence, candidates)) or candidates
        if candidates[0].has_matching_count(model):
            min_lead = min(candidate.count_extra_observations(model) for candidate in candidates)
            candidates = [
                candidate
                for candidate in candidates
                if candidate.count_extra_observations(model) == min_lead
            ]

        first, *others = sorted(candidates, key=self._get_name_similarity, reverse=True)
        if not all(map(first.equals, others)):
            names = format_names(candidate.file.name for candidate in candidates)
            return _ask_for_statistics(f"its VecNormalize could be any of {names}", first.file)
        is_named = self._find_owner_by_name(first.file) == self._stem
        return self.check_candidate(read_statistics(first.file), is_named)

    def _get_name_similarity(self, statistics: Normalizer) -> float:
        return SequenceMatcher(None, self._stem, statistics.file.name).ratio()

    def check_callback_file(self, statistics: Normalizer) -> Pairing:
        """Accept or reject the statistics that CheckpointCallback named after the zip.

        Their count is ahead of the model's steps if learn() was called again, which restarts the
        steps from 0.
        """
        is_ahead = statistics.count_extra_observations(self.model) > 0
        if is_ahead and self.fits(statistics) and not statistics.is_ruled_out(self.model):
            return _accept(statistics, "the callback named it after the zip")
        return self.check_candidate(statistics, is_named=True)

    def check_candidate(self, statistics: Normalizer, is_named: bool) -> Pairing:
        """Accept or reject the last candidate. `is_named` means it is named after the model."""
        model, file = self.model, statistics.file
        if not self.fits(statistics):
            return self.reject_wrong_space(statistics)
        if statistics.matches_last_obs(model):
            return _accept(statistics, "its last observation is the zip's")
        if statistics.is_ruled_out(model):
            return _ask_for_statistics(f"it and {file.name} were not saved together")
        error = statistics.compute_error(model)
        if not statistics.moments and not error:
            return _accept(statistics, "it normalizes only rewards")
        is_same_folder = file.parent.path == model.location.parent.path
        if not model.timesteps and (is_named or is_same_folder):
            return _accept(statistics, "it lies beside a zip that has no steps")

        if error is not None and error < MIN_TOLERANCE:
            return _accept(statistics, "it reproduces the zip's last observation")
        return self._check_count(statistics, is_named, error)

    def _check_count(self, statistics: Normalizer, is_named: bool, error: float | None) -> Pairing:
        """Go by the number of observations, which is the weakest evidence."""
        model, file = self.model, statistics.file
        if not statistics.has_matching_count(model):
            return _ask_for_statistics(
                f"{file.name} has seen {round(statistics.count):,} observations, and the model "
                f"took {model.timesteps or 0:,} steps, so they were not saved together"
            )
        # Any training of that length has the same count. An off-policy zip can show more.
        is_in_doubt = model.is_off_policy and model.was_saved_again and not is_named
        if is_in_doubt and not statistics.matches_last_raw_obs(model):
            why = f"it was loaded and saved again, so nothing shows that {file.name} is its own"
            return _ask_for_statistics(why, file)
        if error is None or self._reproduces(statistics):
            return _accept(statistics, "its count is the zip's number of steps")
        return _ask_for_statistics(f"{file.name} doesn't reproduce its last observation")

    def reject_wrong_space(self, statistics: Normalizer) -> Pairing:
        return _ask_for_statistics(f"{statistics.file.name} is for a different observation space")

    def _handle_no_candidates(self, others: list[File]) -> Pairing:
        """Return the result when no file matches. `others` are other models' statistics."""
        if not self.is_needed and not self.model.was_trained:
            return Pairing()  # it was never trained, so it acts as predict() does
        why = "it doesn't show whether training used VecNormalize, and no statistics are near it"
        if self.is_needed:
            why = "it was trained with VecNormalize, whose statistics are in no file near it"
        if others:
            why += f" ({format_names([file.name for file in others], 3)}: saved with another model)"
        if broken := [file.name for file in self._iter_nearby_pickles() if _has_broken_start(file)]:
            why += f" ({format_names(broken, 3)}: damaged, or no pickle)"
        return _ask_for_statistics(why)

    def _reproduces(self, statistics: Normalizer) -> bool:
        error = statistics.compute_error(self.model)
        return error is not None and error < statistics.compute_tolerance(self.model)

    def _is_from_other_run(self, statistics: Normalizer) -> bool:
        if statistics.matches_last_obs(self.model):
            return False
        if owners := [other for other in self._other_models if statistics.matches_last_obs(other)]:
            is_reused = statistics.is_frozen and bool(statistics.moments)
            return not is_reused and not any(map(self.model.is_same_run, owners))
        if statistics.has_matching_count(self.model) or self._reproduces(statistics):
            return False
        owners = [other for other in self._other_models if statistics.has_matching_count(other)]
        return bool(owners) and not any(map(self.model.is_same_run, owners))

    def _is_from_this_run(self, stem: str | None) -> bool:
        return any(get_stem(other.location.name) == stem for other in self._same_run_models)

    def _find_owner_by_name(self, file: File) -> str | None:
        """Return the stem of the model that a file, or its sub-folder, is named after.

        A name with another step in it belongs to that step's model, even if that was deleted.
        """
        is_below = file.parent.parent.path == self.model.location.parent.path
        name = f"{file.parent.name}/{file.name}" if is_below else file.name
        step = _STEP_IN_NAME.search(file.name)
        if step and int(step[1]) != self.model.timesteps:
            return get_stem(file.name).replace("_vecnormalize_", "_")
        stems = [self._stem, *(get_stem(other.name) for other in self._other_zips)]
        return max((stem for stem in stems if _has_word(name, stem)), key=len, default=None)

    @property
    def _stem(self) -> str:
        return get_stem(self.model.location.name)

    @cached_property
    def _folders(self) -> list[Folder]:
        """The model's folder, its sub-folders and its parent."""
        folder = self.model.location.parent
        below = [inner for name, inner in folder.folders.items() if not name.startswith(".")]
        return [folder, *below[:_MAX_FILES], *folder.ancestors(1)]

    def _iter_nearby_files(self) -> Iterator[File]:
        for folder in self._folders:
            with suppress(CkptconvError):  # a folder that we may not list
                yield from folder.files.values()

    def _iter_nearby_pickles(self) -> Iterator[File]:
        return (file for file in self._iter_nearby_files() if _PICKLE_NAME.fullmatch(file.name))

    @cached_property
    def _other_zips(self) -> list[File]:
        zips = (file for file in self._iter_nearby_files() if file.name.endswith(".zip"))
        return [file for file in zips if file.path != self.model.location.path]

    @cached_property
    def _other_models(self) -> list[SavedModel]:
        return list(filter(None, map(SavedModel.try_peek, self._other_zips[-_MAX_FILES:])))

    @cached_property
    def _same_run_models(self) -> list[SavedModel]:
        return list(filter(self.model.is_same_run, self._other_models))


def _accept(statistics: Normalizer, why: str) -> Pairing:
    logger.info("%s: these statistics are used, since %s", statistics.file.label, why)
    return Pairing(statistics)


def _ask_for_statistics(why: str, best_guess: File | None = None) -> Pairing:
    """Return a refusal that asks the user to pass --set statistics."""
    path = best_guess.label if best_guess else "PATH"
    suggestions = (
        suggest_setting("Name the file that was saved with it:", statistics=path),
        suggest_setting("Or, if training normalized no observations:", statistics="none"),
    )
    return Pairing(refusal=UnknownStep(why, suggestions))


def _has_word(name: str, word: str) -> bool:
    """Return whether `name` contains `word` as a whole word: run_1 is not in run_10."""
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", name, re.IGNORECASE))


def _holds_statistics(file: File) -> bool:
    """Return whether a file is a VecNormalize, or is named like one and too damaged to tell."""
    with suppress(CkptconvError), file.peek():
        if b"VecNormalize" in file.read(0, _CLASS_SEARCH_BYTES):
            return True
    return "normaliz" in file.name.lower() and _has_broken_start(file)


def _has_broken_start(file: File) -> bool:
    """Return whether a pickle is too damaged for its first bytes to show its class."""
    with suppress(CkptconvError), file.peek():
        head = file.read(0, _CLASS_SEARCH_BYTES)
        is_cut_off = len(head) < _CLASS_SEARCH_BYTES and not head.endswith(_PICKLE_END)
        return is_cut_off or detect_kind(file) == "other"
    return True


def _peek_statistics(file: File) -> Normalizer:
    with file.peek():
        return read_statistics(file)
