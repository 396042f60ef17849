"""A transformers model, laid out by torch as Megatron's ranks would save it.

The fixtures hold Megatron's own saves. These cover the sizes and layouts that those don't.
"""

import json
import re
from argparse import Namespace
from itertools import product
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp


def args_of(config, **others):
    return Namespace(
        **{
            "num_layers": config.num_hidden_layers,
            "num_attention_heads": config.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": config.num_key_value_heads,
            "norm_epsilon": config.rms_norm_eps,
            "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
            "num_experts": getattr(config, "num_local_experts", None),
            **others,
        }
    )


def _mlp(weights, prefix, rank, size):
    names = (
        ("w1", "w3", "w2")
        if f"{prefix}.w1.weight" in weights
        else ("gate_proj", "up_proj", "down_proj")
    )
    gate, up, down = (weights[f"{prefix}.{name}.weight"] for name in names)
    fused = torch.cat([gate.chunk(size)[rank], up.chunk(size)[rank]])
    return {"linear_fc1.weight": fused, "linear_fc2.weight": down.chunk(size, 1)[rank]}


def layer_of(weights, config, number, rank=0, tensor=1, expert=1, expert_tensor=1, grouped=False):
    """One layer as a rank holds it. `rank` counts within the pipeline stage."""
    own = {n.split(".", 3)[3]: t for n, t in weights.items() if f".layers.{number}." in n}
    own = {name.replace("block_sparse_moe", "mlp"): value for name, value in own.items()}
    part = rank % tensor
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": own["input_layernorm.weight"],
        "pre_mlp_layernorm.weight": own["post_attention_layernorm.weight"],
        "self_attention.linear_proj.weight": own["self_attn.o_proj.weight"].chunk(tensor, 1)[part],
    }
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in own:
            chunks = [
                own[f"self_attn.{x}_proj.{kind}"].chunk(config.num_key_value_heads) for x in "qkv"
            ]
            fused = torch.cat([rows for group in zip(*chunks, strict=True) for rows in group])
            layer[f"self_attention.linear_qkv.{kind}"] = fused.chunk(tensor)[part]
    for letter in "qk":
        if (norm := own.get(f"self_attn.{letter}_norm.weight")) is not None:
            layer[f"self_attention.{letter}_layernorm.weight"] = norm
    if "mlp.gate.weight" not in own:
        return layer | {f"mlp.{n}": t for n, t in _mlp(own, "mlp", part, tensor).items()}

    layer["mlp.router.weight"] = own["mlp.gate.weight"]
    count = config.num_local_experts // expert
    for local in range(count):
        prefix = f"mlp.experts.{rank // expert_tensor % expert * count + local}"
        for name, value in _mlp(own, prefix, rank % expert_tensor, expert_tensor).items():
            layer[
                "mlp.experts." + (f"{name}{local}" if grouped else f"local_experts.{local}.{name}")
            ] = value
    return layer


def _padded(matrix, multiple):
    return torch.cat([matrix, torch.ones(-len(matrix) % multiple, matrix.shape[1])])


def save_per_rank(
    folder, weights, config, depths, tensor=1, expert=1, expert_tensor=None, grouped=False
):
    """depths[chunk][stage] is how many layers each virtual chunk of each stage has."""
    expert_tensor, stages = expert_tensor or tensor, len(depths[0])
    args = args_of(
        config,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=stages,
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=expert_tensor,
        make_vocab_size_divisible_by=4,
    )
    embedding = weights["model.embed_tokens.weight"]
    head = weights.get("lm_head.weight", embedding)
    for rank in range(max(tensor, expert * expert_tensor)):
        numbers, chunks = iter(range(config.num_hidden_layers)), {}
        for chunk, stage in product(range(len(depths)), range(stages)):
            state = chunks[chunk, stage] = {}
            for local in range(depths[chunk][stage]):
                layer = layer_of(
                    weights, config, next(numbers), rank, tensor, expert, expert_tensor, grouped
                )
                state |= {f"decoder.layers.{local}.{n}": t.clone() for n, t in layer.items()}
        last = chunks[len(depths) - 1, stages - 1]
        last["decoder.final_layernorm.weight"] = weights["model.norm.weight"]
        chunks[0, 0]["embedding.word_embeddings.weight"] = _padded(embedding, 4 * tensor).chunk(
            tensor
        )[rank % tensor]
        if stages > 1 or not config.tie_word_embeddings:
            last["output_layer.weight"] = _padded(head, 4 * tensor).chunk(tensor)[rank % tensor]

        for stage in range(stages):
            name = f"mp_rank_{rank % tensor:02d}"
            name += f"_{stage:03d}" if stages > 1 else ""
            name += f"_{rank // expert_tensor % expert:03d}" if expert > 1 else ""
            keys = (
                [f"model{chunk}" for chunk in range(len(depths))] if len(depths) > 1 else ["model"]
            )
            models = {key: chunks[chunk, stage] for chunk, key in enumerate(keys)}
            Path(folder, name).mkdir(parents=True)
            torch.save(
                {"args": args, "iteration": 10, **models}, Path(folder, name, "model_optim_rng.pt")
            )


def stacked(weights, config):
    """The whole tensors of torch_dist, with an axis for the layers and one for the experts."""
    state = {
        "embedding.word_embeddings.weight": weights["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": weights["model.norm.weight"],
    }
    if not config.tie_word_embeddings:
        state["output_layer.weight"] = weights["lm_head.weight"]
    stacks = {}
    for number in range(config.num_hidden_layers):
        for name, value in layer_of(weights, config, number).items():
            of_all = re.sub(r"local_experts\.\d+", "experts", name)
            stacks.setdefault(of_all, {}).setdefault(number, []).append(value)
    for name, layers in stacks.items():
        rows = [torch.stack(one) if ".experts." in name else one[0] for one in layers.values()]
        state[f"decoder.layers.{name}"] = torch.stack(rows)
    return state


def save_distributed(folder, state, args=None, planner=None):
    dcp.save(state, checkpoint_id=folder, planner=planner, no_dist=True)
    torch.save({"args": args, "iteration": 10} if args else {}, Path(folder, "common.pt"))
    Path(folder, "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
