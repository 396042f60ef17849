"""Each operation that we lower gives what torch does, on random shapes and on every back end."""

import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ckptconv.core.arrays import from_numpy, to_numpy
from ckptconv.policy.aten import program
from ckptconv.policy.aten.arrays import CannotLower
from ckptconv.policy.backends import onnx_graph
from ckptconv.policy.backends.c import files
from ckptconv.policy.folder import manifest
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.program import PolicyProgram
from ckptconv.policy.runtime import policy as runtime
from ckptconv.trust.child import serialize, tracing
from tests.support.compiled import InC

ROWS = 3


def unary(x, size):
    plain = "abs asinh atan ceil cos cosh erf exp exp2 expm1 floor neg round sigmoid sign sin sinh"
    positive = "log log10 log1p log2 reciprocal rsqrt sqrt"
    return [
        *(getattr(torch, name)(x * 2) for name in f"{plain} tanh trunc".split()),
        *(getattr(torch, name)(x.abs() + 0.1) for name in positive.split()),
        *(
            function(x.tanh() * 0.9)
            for function in (torch.asin, torch.acos, torch.atanh, torch.tan)
        ),
        torch.acosh(x.abs() + 1.1),
        torch.round((x * 4).floor() / 2),
        torch.round(x, decimals=1),
    ]


def binary(x, size):
    y, positive = x.flip(-1)[:, :1] * 1.5, x.abs() + 0.5
    whole = (x * 5).long()
    return [
        *(x + y, x - y, 2 - x, x * y, x / positive, torch.add(x, y, alpha=3), x // 0.7),
        *(torch.div(x, positive, rounding_mode="trunc"), x % 0.7, torch.fmod(x, 0.7), whole % 3),
        *(x**2, x**3, x**0, x**11 / 1e4, positive**-1.5, positive**0.5, positive**y, 2**x),
        *(torch.maximum(x, y), torch.minimum(x, y), torch.max(x, y), torch.atan2(x, y)),
        *(torch.atan2(-x.floor(), -y.floor()), torch.atan2(x.floor(), -y.floor())),
        *(x.clamp(-0.5, 0.2), x.clamp(min=0), x.clamp(max=y), torch.lerp(x, y, 0.3), whole // 2),
    ]


def truth_values(x, size):
    whole, y = (x * 2).round(), x.flip(1)
    first, second = x > 0, y < 0.5
    masked = x.clone()
    masked[first] = -1.0
    return [
        *(whole == 1, whole != 1, whole < 1, whole <= 1, whole > 0, whole >= 0, x >= y),
        *(first & second, first | second, first ^ second, ~first, first + second, whole.bool()),
        *(torch.logical_and(whole, y), torch.logical_or(whole, whole), torch.logical_not(whole)),
        *(torch.logical_xor(whole, first), first.any(1), first.all(-1), masked),
        *(x.log().isnan(), (x / whole).isinf(), torch.where(first, x, y), x.masked_fill(first, 2)),
        *(torch.nan_to_num(x.log()), x.masked_fill(first, -torch.inf).clamp(min=-9), x.int()),
    ]


def activations(x, size):
    names = """relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardswish
        hardsigmoid leaky_relu logsigmoid tanhshrink softshrink hardshrink"""
    return [
        *(getattr(F, name)(x * 3) for name in names.split()),
        *(
            F.elu(x, 0.3),
            F.gelu(x, approximate="tanh"),
            F.softplus(x * 90),
            F.glu(x.repeat(1, 2, 1, 1), 1),
        ),
        *(F.prelu(x, torch.tensor([0.3])), F.normalize(x, dim=2), F.dropout(x, training=False)),
    ]


def reductions(x, size):
    axis = size(1, 3)
    return [
        *(x.sum(axis), x.sum((1, 3), keepdim=True), x.mean(axis), x.mean((2, 3)), x.prod(axis)),
        *(x.amax((1, 2)), x.amin(axis), *x.max(axis), *x.min(axis, keepdim=True), x.cumsum(axis)),
        *(x.argmax(axis), x.argmin(axis), x.var(axis), x.std((1, 3), unbiased=False)),
        *(
            x.softmax(axis),
            x.log_softmax(axis),
            x.logsumexp(axis),
            x.norm(dim=axis),
            x.norm(1, 2),
            x.norm(torch.inf, 3),
        ),
        *(*x.sort(axis), *x.sort(descending=True), *x.topk(2, axis), *x.topk(1, largest=False)),
    ]


def movements(x, size):
    axis = size(1, 3)
    written = x.clone()
    written[:, 1, :, ::2] = x[:, 0, :, :1]
    written[:, :, [0, 2]] *= 2
    return [
        *(x.permute(0, 3, 1, 2), x.transpose(1, axis), x.flatten(1), x.unsqueeze(2).squeeze(2)),
        *(x[:, 1:], x[..., 1::2], x[:, :, -1], x[:, :, [2, 0, 0]], x.flip(axis), x.roll(1, axis)),
        *(*x.split([1, x.shape[axis] - 1], axis), *x.chunk(2, axis), x.unbind(axis)[1], written),
        *(
            torch.cat([x, torch.ones_like(x), x[:, :0].sum(1, True) + x], axis),
            torch.stack([x, -x], 2),
        ),
        *(x[:, :1].expand_as(x), x.repeat(1, 2, 1, 2), x.repeat_interleave(2, axis), x.triu()),
        *(x.diagonal(0, 2, 3), x.unfold(3, 2, 1), F.pad(x, (1, -1, 0, 2), value=0.5)),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
        *(F.interpolate(x, scale_factor=2), F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2)),
    ]


def computed_indexes(x, size):
    axis = size(1, 3)
    order, best = x.argsort(axis), x.sum((2, 3)).argmax(1)
    rows, table = torch.arange(len(x)), torch.arange(60.0).reshape(20, 3)
    put = x.clone()
    put[rows, best] = 7.0
    return [
        *(x.gather(axis, order), x.gather(axis, order[:, :2, :2, :1]), x[rows, best]),
        *(x[rows, :, best * 0 - 1], x[rows, best, :, best * 0], table[best], put),
        *(F.embedding(order, table), F.one_hot(best, 9), table.index_select(0, best)),
        *(torch.zeros_like(x).scatter(axis, order, x), x.scatter(axis, order[:, :1, :1, :1], 2.0)),
        x.scatter_add(axis, order // 2, x),
    ]


def pools(x, size):
    x = x.repeat(1, 1, 2, 2) + torch.arange(x.shape[3] * 2)
    kernel, stride, count = size(2, 3), size(1, 3), size(2, 4)
    line, volume = x.flatten(2), x[:, None]
    return [
        *(F.max_pool2d(x, kernel), F.max_pool2d(x, 2, stride, 1, dilation=2, ceil_mode=True)),
        *(F.avg_pool2d(x, kernel), F.avg_pool2d(x, kernel, stride, 1, ceil_mode=True)),
        *(
            F.avg_pool2d(x, 3, stride, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
        ),
        *(
            F.adaptive_avg_pool2d(x, (count, 5)),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_max_pool2d(x, count),
        ),
        *(
            F.max_pool1d(line, kernel, stride),
            F.avg_pool1d(line, kernel),
            F.adaptive_avg_pool1d(line, count),
        ),
        *(
            F.max_pool3d(volume, 2),
            F.avg_pool3d(volume, 2, 1),
            F.adaptive_avg_pool3d(volume, (2, 4, 5)),
        ),
        F.adaptive_max_pool3d(volume, 2),
        *(
            F.interpolate(x, (5, 9), mode="bilinear", align_corners=corners)
            for corners in (True, False)
        ),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    ]


def products(x, size):
    flat, first = x.flatten(1), x[:, 0]
    weight = torch.linspace(-1, 1, flat.shape[1] * 2).reshape(-1, 2)
    return [
        *(x @ x.transpose(2, 3), first @ first.mT, flat @ weight, weight[: x.shape[2]].T @ x),
        *(
            torch.einsum("bchw,bdhw->bcd", x, x),
            torch.addmm(flat[:, :2], flat, weight, alpha=2, beta=3),
        ),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.cosine_similarity(x, x.flip(1), dim=2),
    ]


class Layers(nn.Module):
    """Each is given the input in the shape that it takes."""

    def __init__(self, kind, shape, size):
        super().__init__()
        channels, height, width = shape
        kernel, stride = size(1, 3), size(1, 2)
        self.by_rank = nn.ModuleDict()
        for rank, layers in {
            "convolutions": lambda: {
                3: [
                    nn.Conv1d(channels, 2, kernel, stride, 1, 2),
                    nn.ConvTranspose1d(channels, 2, 2),
                ],
                4: [
                    nn.Conv2d(channels, 3, kernel, stride, (1, 0)),
                    nn.Conv2d(channels, 3, 2, padding="same", bias=False),
                    nn.Conv2d(channels, 2 * channels, 2, stride, dilation=2, groups=channels),
                    nn.ConvTranspose2d(channels, channels, 3, 2, 1, 1, groups=channels),
                ],
                5: [nn.Conv3d(1, 2, 2, stride, 1)],
            },
            "norms": lambda: {
                3: [nn.BatchNorm1d(channels), nn.InstanceNorm1d(channels)],
                4: [
                    *(nn.BatchNorm2d(channels), nn.InstanceNorm2d(channels, affine=True)),
                    *(nn.GroupNorm(1, channels), nn.GroupNorm(channels, channels, affine=False)),
                    *(nn.LayerNorm(width), nn.LayerNorm([height, width], bias=False)),
                    *(nn.LayerNorm(width, elementwise_affine=False), nn.RMSNorm(width)),
                ],
            },
            "sequences": lambda: {
                3: [
                    nn.GRU(height * width, 3, batch_first=True),
                    nn.LSTM(height * width, 3, 2, batch_first=True, bidirectional=True),
                    nn.TransformerEncoderLayer(height * width, height, 5, batch_first=True),
                    nn.Linear(height * width, 1, bias=False),
                ]
            },
        }[kind]().items():
            self.by_rank[str(rank)] = nn.ModuleList(layers)
        with torch.no_grad():
            for tensor in self.state_dict().values():
                tensor += (torch.rand(tensor.shape) / 3).to(tensor.dtype)

    def forward(self, x):
        inputs = {"3": x.flatten(2), "4": x, "5": x[:, None]}
        results = [layer(inputs[rank]) for rank in self.by_rank for layer in self.by_rank[rank]]
        return tuple(result[0] if isinstance(result, tuple) else result for result in results)


class Function(nn.Module):
    def __init__(self, function, seed=0):
        super().__init__()
        self.function, self.seed = function, seed

    def forward(self, x):
        results = self.function(x, random.Random(self.seed).randint)
        return tuple(result.float() for result in results)


FUNCTIONS = [
    *(unary, binary, truth_values, activations, reductions),
    *(movements, computed_indexes, pools, products),
]
LAYERS = ["convolutions", "norms", "sequences"]


def drawn(kind, seed):
    torch.manual_seed(seed)
    size = random.Random(seed).randint
    shape = (size(2, 4), size(3, 5), size(3, 5))
    module = Layers(kind, shape, size) if kind in LAYERS else Function(kind, seed)
    return module.eval(), torch.randn(ROWS, *shape)


def described(module, x):
    with torch.no_grad():
        return serialize.describe(tracing.export_core_aten(module, (x[:1],)), (x[:1],), rename=str)


def lowered(module, x):
    weights = {name: from_numpy(tensor.numpy()) for name, tensor in module.state_dict().items()}
    graph, given = Graph(weights, stage="network"), Value("x", tuple(x.shape[1:]))
    return graph, given, program.lower_program(graph, *described(module, x), [given])


def on_each_back_end(graph, given, outputs, x):
    stored = {name: to_numpy(tensor) for name, tensor in (graph.weights | graph.constants).items()}
    nodes = manifest._describe_stages(graph)["network"]
    for operations, wrap in (
        (runtime.NUMPY, np.array),
        (runtime._torch_operations(), torch.tensor),
    ):
        values = {name: wrap(array) for name, array in {**stored, "x": x.numpy()}.items()}
        runtime._execute_quietly(runtime._plan(nodes, operations), values)
        for node in graph.nodes():
            assert values[node.output.name].shape == (ROWS, *node.output.shape), node
        yield [np.asarray(values[output.name]) for output in outputs]

    whole = as_a_policy(graph, given, outputs)
    for opset in (13, 18):
        session = onnxruntime.InferenceSession(onnx_graph.build(onnx, whole, opset, False, None))
        yield session.run(None, {"x": x.numpy()})

    Path("c").mkdir()
    for name, text in files.write(whole).items():
        Path("c", name).write_bytes(text)
    in_c = InC("c")
    rows = np.stack([in_c.act(row) for row in x.numpy()])
    parts = np.split(rows, np.cumsum([output.size for output in outputs])[:-1], axis=1)
    yield [part.reshape(ROWS, *one.shape) for part, one in zip(parts, outputs, strict=True)]


def as_a_policy(graph, given, outputs):
    """Whose action is all of the outputs."""
    parts = [[number, {"name": output.name}] for number, output in enumerate(outputs)]
    spec = {
        **dict.fromkeys(["algorithm", "observation_space", "action_space", "source"], ""),
        "observation": manifest._describe_value(given),
        "action": {"kind": "Tuple", "parts": parts},
        "onnx_outputs": {f"result{number}": part["name"] for number, part in parts},
        "stages": manifest._describe_stages(graph),
        "dist_inputs": given.name,
        "state": [],
        "uses_reward": False,
    }
    return PolicyProgram(spec, graph.weights | graph.constants, "test")


def check(kind, seed):
    module, x = drawn(kind, seed)
    with torch.no_grad():
        expected = module(x)
    for results in on_each_back_end(*lowered(module, x), x):
        for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=f"{number}")


@pytest.mark.parametrize("kind", [*FUNCTIONS, *LAYERS])
def test_each_kind(kind):
    check(kind, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
@pytest.mark.parametrize("kind", [*FUNCTIONS, *LAYERS])
def test_more_shapes(kind, seed):
    check(kind, seed)


@pytest.mark.slow
def test_every_lowering_is_among_those_tested():
    descriptions = [described(*drawn(kind, 0))[0] for kind in [*FUNCTIONS, *LAYERS]]
    used = {node["op"] for description in descriptions for node in description["nodes"]}
    assert program.OPERATIONS.keys() - used <= {"alias"}  # which only some versions of torch leave


def test_an_operation_along_the_axis_of_a_scalar():
    names = ["softmax", "log_softmax", "cumsum", "sum", "amax", "argmax"]
    module = Function(lambda x, size: [getattr(x.sum(), name)(0)[None] for name in names])
    x = torch.randn(ROWS, 3)
    expected = [torch.cat(outputs) for outputs in zip(*map(module, x[:, None]), strict=True)]
    for results in on_each_back_end(*lowered(module, x), x):
        np.testing.assert_allclose(np.stack(results), np.stack(expected), atol=1e-5)


def test_no_uninitialized_memory_becomes_a_constant():
    module = Function(lambda x, size: [F.pad(x, (1, 2, 2, 0), "circular")])
    torch.use_deterministic_algorithms(True)  # which fills such memory with NaN
    try:
        _, constants = described(module, torch.randn(1, 2, 4, 4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert constants and not any(np.isnan(constant).any() for constant in constants.values())


def test_weights_keep_their_names():
    network = nn.Sequential(nn.Conv2d(2, 3, 2), nn.LayerNorm(2), nn.Flatten(), nn.Linear(12, 2))
    graph, *_ = lowered(network.eval(), torch.randn(1, 2, 3, 3))
    assert graph.weights.keys() == network.state_dict().keys() and not graph.constants


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.lgamma(x), "lgamma"),
        (lambda x: x.half() * 2, "float16"),
        (lambda x: x.long() & 3, "bitwise"),
        (lambda x: x[x > 0].sum()[None], "depends on the data"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], "max_pool2d_with_indices"),
    ],
)
def test_what_cannot_be_lowered_is_named(function, name):
    with pytest.raises(CannotLower, match=name):
        lowered(Function(lambda x, size: [function(x)]), torch.randn(1, 2, 4, 4))
