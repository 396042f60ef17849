"""Building one of transformers' models with no weights, and taking down what it is made of."""

import copy
import signal
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from catalogue import tracing
from catalogue.tracing import Size, notes

PATH = "_catalogue_path"  # on each config: the fields that lead to it, each followed by a dot
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand, torch.full)
_MOST_SECONDS = 10  # of processor time; the largest model takes about two
_UNTRACED = ("model_type", "transformers_version", "id2label", "label2id", "dtype")


@dataclass
class Build:
    """A model on the meta device, and what was seen while its constructor ran."""

    model: PreTrainedModel
    config: PreTrainedConfig
    sizes: dict  # by a tensor's storage: the shape that it was made with, as traced numbers
    uses: list  # the keys of Notes.uses

    def shape_of(self, tensor):
        """A formula for each axis, or "" where it has none."""
        _, sizes = self.sizes.get(tensor.untyped_storage()._cdata, (None, ()))
        if tuple(map(int, sizes)) != tuple(tensor.shape):
            return ("",) * tensor.ndim
        return tuple(_bare(size.formula) if isinstance(size, Size) else "" for size in sizes)


def _bare(formula):
    return formula[1:-1] if formula.startswith("(") else formula


class _WatchingTensors(TorchFunctionMode):
    """Keeps the sizes that each tensor is made with, and skips the work of initializing it."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = getattr(function, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
            target = arguments[0] if arguments else options.get("tensor")
            if isinstance(target, torch.Tensor) and target.is_meta:
                return target
        result = function(*arguments, **options)
        if function in _FACTORIES and arguments:
            sizes = arguments[0] if isinstance(arguments[0], tuple | list) else arguments
            if all(isinstance(size, int) for size in sizes):
                self.sizes[result.untyped_storage()._cdata] = (result, tuple(sizes))
        return result


def is_a_model(value):
    """Whether this is a class to catalogue, and not the abstract base of a family's classes."""
    if not isinstance(value, type) or not issubclass(value, PreTrainedModel):
        return False
    is_abstract = "pretrained" in value.__name__.lower() and "forward" not in vars(value)
    return not is_abstract and bool(value.config_class)


def sub_configs(config):
    """Each config inside this one, by its field."""
    return {
        field: value for field, value in vars(config).items() if isinstance(value, PreTrainedConfig)
    }


def owner_of(config, path):
    """The config that has the last field of a dotted path, and that field."""
    *parents, field = path.split(".")
    for parent in parents:
        config = vars(config)[parent]
    return config, field


def _trace(config, path):
    fields = vars(config)
    fields[PATH] = path
    for field, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            _trace(value, f"{path}{field}.")
        elif not field.startswith("_") and field not in _UNTRACED:
            fields[field] = tracing.traced(value, path + field)


def build(model_class, config, changes=None):
    """Build the class from a copy of the config, with some fields changed behind its back."""
    config = copy.deepcopy(config)
    for path, value in (changes or {}).items():
        owner, field = owner_of(config, path)
        vars(owner)[field] = copy.deepcopy(value)
    _trace(config, "")
    tracing.start_notes()
    with _time_limit(), torch.device("meta"), _WatchingTensors() as watching:
        model = model_class(config)
    built = Build(model, config, watching.sizes, list(notes.uses))
    notes.is_paused = True
    return built


@contextmanager
def _time_limit():
    """Some constructors never end if they are given a size of 0 or 1."""

    def give_up(number, frame):
        raise TimeoutError

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


@contextmanager
def _paused():
    was_paused, notes.is_paused = notes.is_paused, True
    try:
        yield
    finally:
        notes.is_paused = was_paused


@contextmanager
def watching_transformers():
    """Patch transformers to report to `notes`. The modeling modules must have been imported."""
    start, finish = PreTrainedModel.__init__, PreTrainedModel.post_init
    read, labels = PreTrainedConfig.__getattribute__, PreTrainedConfig.num_labels

    def start_model(self, *arguments, **options):
        with _paused():
            start(self, *arguments, **options)
        notes.builders.append(self)

    def finish_model(self):
        with _paused():
            finish(self)
        if self in notes.builders:
            del notes.builders[notes.builders.index(self) :]

    def read_field(self, name):
        fields = object.__getattribute__(self, "__dict__")
        field = type(self).attribute_map.get(name, name)
        is_a_field = field in fields or not hasattr(type(self), field)  # it may be an optional one
        if is_a_field and PATH in fields and not field.startswith("_"):
            notes.add("read", fields[PATH] + field)
        return read(self, name)

    def count_labels(self):
        path = vars(self).get(PATH)
        return labels.fget(self) if path is None else Size(labels.fget(self), f"{path}num_labels")

    patches = [
        mock.patch.object(PreTrainedModel, "__init__", start_model),
        mock.patch.object(PreTrainedModel, "post_init", finish_model),
        mock.patch.object(PreTrainedModel, "initialize_weights", lambda self: None),
        mock.patch.object(PreTrainedConfig, "__getattribute__", read_field),
        mock.patch.object(PreTrainedConfig, "num_labels", property(count_labels, labels.fset)),
    ]
    # Some losses ask for SciPy as they are built, and only use it in training.
    shadows = {**tracing.BUILTINS, "requires_backends": lambda *arguments: None}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name:
            patches.append(mock.patch.dict(vars(module), shadows))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        # What is float32 even so is what transformers keeps in float32.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        yield
