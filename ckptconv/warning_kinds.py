"""Every warning that ckptconv can give, each with the reason why the output is still correct.

Anything that might make the output wrong is an error instead. docs/errors.md lists these, and
`python -m tests.support.transcripts` brings that list up to date.
"""

from enum import Enum
from typing import NewType

# Only this module creates one, so mypy rejects a warning that isn't declared here.
WarningText = NewType("WarningText", str)


class Warn(Enum):
    """A kind of warning. Call it with the values for its template's fields."""

    def __init__(self, template: str, reason: str) -> None:
        self.template = template
        self.reason = reason

    def __call__(self, **facts: object) -> WarningText:
        return WarningText(self.template.format(**facts))

    # Flags.
    NO_EFFECT = (
        "{flag} has no effect, since {why}.",
        "The output is the one that you would get without the flag.",
    )
    NOTHING_RENAMED = (
        "no tensor of {model} has {old} in its name.",
        "No value changes, and a folder's names are still checked.",
    )
    QUANTIZED_NOT_CAST = (
        "{model} is quantized, and --dtype leaves its quantized values and scales as they are "
        "({names}).",
        "The quantized values keep their scales, so the weights are unchanged.",
    )
    RUNS_CODE = (
        "--trust runs the checkpoint's code, with your permissions, in a child process.",
        "You asked for it, and the export is compared with the live network.",
    )

    # What was saved alongside a model.
    LEFT_OUT = (
        "{source}: left out {names} ({why}).",
        "The whole state dict is in the output, and these are outside it. A Hugging Face folder "
        "keeps trained tensors in `extra/`, and a policy is refused without its normalizer.",
    )
    NO_WEIGHTS = (
        "{model} has no weights.",
        "Nothing is written for it, and the others are complete.",
    )
    NEVER_SAVED = (
        "{why}.",
        "The warning names a model that was never saved. The rest are complete.",
    )
    NOT_IN_NETWORK = (
        "these are not part of the policy network: {names}.",
        "Your network loaded strictly without them, and none of them is a normalizer.",
    )
    NOT_SENT = (
        "{folder}: did not send {names}, which no loader reads. --copy GLOB sends such files.",
        "Every file that the model needs was sent.",
    )
    NOT_DELETED = (
        "These could not be deleted, so remove them yourself: {names}.",
        "They are hidden temporary files, which no loader reads.",
    )

    # How weights were saved.
    NO_MASTER_WEIGHTS = (
        "{folder} has no *_optim_states.pt files, so these are the weights in training precision, "
        "not the fp32 master weights.",
        "They are the weights that the model computed with.",
    )
    STALE_FILE = (
        "{file} lies beside shards, and from_pretrained would load it instead of them. The shards "
        "were read; to read that file, pass its path.",
        "The shards are the later save, since saving in one file removes any shards.",
    )
    NOT_IN_INDEX = (
        "{shard} holds {names}, which {index} omits.",
        "They are read, as transformers reads them.",
    )
    SAME_NAME = (
        "{file}: different keys flatten to the same name, so the later tensors are named {names}.",
        "Every tensor is written.",
    )
    POSSIBLE_TIE = (
        "{file}: its metadata gives a tensor's name for {keys}. That is treated as a comment; if "
        "the weights are tied, call tie_weights() after loading.",
        "Every stored tensor is written, and a strict load names a tie that is missing.",
    )
    TIES_WITHOUT_CONFIG = (
        "{model} has no config.json, so tied weights cannot be restored.",
        "Every stored tensor is written, and a strict load names a tie that is missing.",
    )
    UNKNOWN_TIES = (
        "{model}: the tied weights of {architecture} are not known, so they are not restored. "
        "Call tie_weights() after loading with strict=False.",
        "Every stored tensor is written, and from_pretrained restores the ties itself.",
    )
    PADDED_VOCABULARY = (
        "{model} has no config, so its vocabulary keeps any padding, and its names are Llama's and "
        "Qwen's. Pass --base with the model that training started from.",
        "Megatron computed with those rows too. A folder or GGUF is refused without a config.",
    )

    # Hugging Face folders.
    NO_TOKENIZER = (
        "{model} has no tokenizer. Pass a --base that has one.",
        "The model is complete. Use it with the tokenizer that it was trained with.",
    )
    NO_CUSTOM_CODE = (
        "{model} has a config that names custom code, which is not beside it ({names}). Pass a "
        "--base that has those files.",
        "The weights are complete, and `trust_remote_code` fails clearly, as it does on the input.",
    )
    UNEXPECTED_TENSORS = (
        "{model}: {architecture} is not known to have {names}. They are written, but "
        "from_pretrained may ignore them.",
        "Either save_pretrained wrote the input, which loads in the same way, or you have set "
        "`names=keep`.",
    )
    VERSION_5_NAMES = (
        "{model} keeps transformers 5's in-memory tensor names, since they cannot be converted to "
        "the on-disk names here. Version 4 may not load it.",
        "transformers 5, for which folders are written, loads every tensor.",
    )
    TIED_IN_VERSION_4 = (
        "{model}: {name} differs from {owner}, which this family's config cannot express. "
        "transformers 5 keeps them apart, but version 4 would tie them.",
        "transformers 5, for which folders are written, loads both.",
    )
    QUANTIZED_MTP = (
        "{base}: its multi-token prediction layers are quantized, so they are not copied.",
        "They were not trained, and only speed up some servers.",
    )

    # Policies.
    ATARI_WRAPPERS = (
        "RLlib wrapped this Atari environment (resizing and frame stacking). Feed the policy the "
        "wrapped observations.",
        "The policy takes the same input as in training, and refuses any other shape.",
    )
    ZOO_WRAPPERS = (
        "it was trained behind {wrappers}. Wrap the environment in the same way.",
        "The policy takes the same input as in training. Wrappers belong to the environment.",
    )
    WEIGHTS_ONLY_WRITTEN = (
        "only the weights were written, since {why}.",
        "You asked for `--weights-only`, and the folder refuses to act.",
    )
    NETWORK_AS_CODE = (
        "its network uses {operation}, which ckptconv cannot convert. It is in policy.pt2 instead, "
        "which needs torch, and should be trusted only as you would trust code.",
        "That file is compared with the live network.",
    )

    # Choosing from a run. The output is the checkpoint that the summary names.
    UNREADABLE = (
        "{problem}",
        "A file or a folder of a run could not be read. The selected checkpoint is complete, and "
        "the summary names it.",
    )
    BROKEN_LOG = (
        "{file} {problem}.",
        "A part of Tune's records cannot be parsed. Scores come only from the parts that can.",
    )
    BETTER_WAS_DELETED = (
        "{metric} was better at step {step}, whose checkpoint is not there.",
        "The best of the checkpoints that are there is taken.",
    )
    LATER_WAS_DELETED = (
        "training reached step {step}, but the newest checkpoint that is there is {checkpoint}.",
        "The output is that checkpoint's model, and the summary names it.",
    )
    NO_VALUE = (
        "these have no value for {metric}, and were skipped: {checkpoints}.",
        "The best of those that have one is selected.",
    )
    SEVERAL_VALUES = (
        "{checkpoint} is from one of {count} results of iteration {step}, and it is unclear which. "
        "The last one's {metric} is used.",
        "`--best` stops if the winner depends on that.",
    )
    NO_LATEST = (
        "the `latest` of {run} names {tag}, which is not there.",
        "The newest existing save is selected, and the summary names it.",
    )
    UNFINISHED = (
        "{checkpoint} is used instead of one that is unfinished: {problem}",
        "The selected checkpoint is complete, and the summary names it.",
    )
    MAY_BE_UNFINISHED = (
        "{checkpoint} may be unfinished: there is no {file} for it.",
        "It is refused unless its weights are complete.",
    )

    # watch.
    WAITING = ("{problem}", "`watch` exports nothing while that lasts, and polls again.")
    NOT_RUN_FOLDER = (
        "{folder} is not a run, and the runs inside it are not watched. Pass the folder of one: "
        "{runs}.",
        "Nothing is exported.",
    )
    NOT_EXPORTED = (
        "{checkpoint} {fate}: {problem}",
        "`watch` wrote nothing for it, and with `--once` exits with that error's code.",
    )
    RESTARTED = (
        "{sign}, so the run seems to have started again. What it saves from now on counts as newer "
        "than the earlier exports, and gets folders of its own beside them.",
        "Each export is its own checkpoint, and none is written over.",
    )
    LATE_CHECKPOINT = (
        "{checkpoint} has appeared after step {step}, and counts as older. If the run has started "
        "again, watch it into a new destination.",
        "Each export is its own checkpoint, and none is written over.",
    )
    UNORDERED = (
        "{problem} Whatever is saved from now on counts as newer than all of them.",
        "Each export is its own checkpoint. With `--once` this is an error.",
    )
    UNSCORED_EXPORTS = (
        "these exports have no value for {metric}, so none of them can be the best: {folders}.",
        "They are kept.",
    )
    EXPORT_GONE = (
        "{export} is not there any more, and is not counted.",
        "No other export is pruned in its place.",
    )
    NOT_PRUNED = ("{export} is not pruned, since {why}.", "More is kept than was asked for.")
    FOREIGN_BEST = (
        "{path} is not this watch's, so it does not lead to the best export. Move it away.",
        "It is yours, and is left alone. The exports themselves are complete.",
    )

    # Commands that write nothing: inspect, diff and evaluate.
    WOULD_BE_REFUSED = (
        "{problem}",
        "A command that writes nothing reports what `convert` or `extract-policy` would stop at.",
    )
    CHECK_FAILED = ("{problem}", "It is a finding of `inspect --check`, which then exits 1.")
    NOT_RUN = ("{file} was not run, since {why}.", "`--check` says what it did not check.")
    COMPARED_WITHOUT_CONFIG = (
        "{model} is compared with no config, so its vocabulary keeps any padding, and its names "
        "are Llama's and Qwen's. Compare it with a folder that has the config of training.",
        "`diff` then finds a difference, and exits 1.",
    )
    COMPARED_UNMERGED = (
        "{model} is an adapter. Pass --merge-lora and --base, as to `convert`.",
        "`diff` then finds a difference, and exits 1.",
    )
    COMPARED_AS_IT_IS = (
        "{model} is compared as it is, since `convert` would refuse it: {problem}",
        "`diff` then finds a difference, and exits 1.",
    )
    OUTPUTS_DIFFER = (
        "{a} and {b} took the same actions, but their networks' outputs differ, so on other "
        "observations they may not.",
        "The verdict of `diff --actions` is on the steps that were sampled.",
    )
    NOT_CLIPPED = (
        "{b} acts as {a} does, but doesn't clip its actions to [{low:g}, {high:g}].",
        "It explains a difference that `diff --actions` has found, which then exits 1.",
    )
    OTHER_ENVIRONMENT = (
        "{policy} {difference}.",
        "The environment's bounds or choices are not the policy's. The returns are those it got.",
    )
    EPISODE_CUT_OFF = (
        "an episode was cut off after {steps:,} steps.",
        "Its return is that of those steps.",
    )


def make_no_effect_warning(flag: str, why: str) -> WarningText:
    """Return the warning for a flag that has no effect here."""
    return Warn.NO_EFFECT(flag=flag, why=why)


def prefix_warning(label: str, warning: WarningText) -> WarningText:
    """Prefix a warning that names no file with the file's label."""
    return WarningText(f"{label}: {warning}")
