"""ZeRO checkpoints of any world size, cut with torch as DeepSpeed cuts them.

The benchmarks check that DeepSpeed's own script reads them back to the same weights.
"""

from pathlib import Path

import torch


def padded(flat, multiple):
    return torch.nn.functional.pad(flat, (0, -flat.numel() % multiple))


def cut(tensors, stage, world):
    """Each rank's vector for one parameter group."""
    if stage < 3:
        return list(padded(torch.cat([t.flatten() for t in tensors]), 2 * world).reshape(world, -1))
    return list(
        torch.cat(
            [padded(t.flatten(), world).reshape(world, -1 if t.numel() else 0) for t in tensors], 1
        )
    )


def write(folder, weights, stage=3, world=2, step=1, groups=1, adam=True, **model_state):
    tag = Path(folder) / f"global_step{step}"
    tag.mkdir(parents=True)
    grouped = [dict(list(weights.items())[index::groups]) for index in range(groups)]
    vectors = [cut(list(group.values()), stage, world) for group in grouped]
    module = {n: torch.empty(0) if stage == 3 else t.bfloat16() for n, t in weights.items()}
    model = {
        "module": module, "buffer_names": [], "shared_params": {}, "frozen_param_shapes": {},
        "param_shapes": [{name: t.shape for name, t in group.items()} for group in grouped],
        "global_steps": step, "dp_world_size": world, "mp_world_size": 1, "ds_version": "0.20.3",
        "ds_config": {"zero_optimization": {"stage": stage}}, **model_state,
    }  # fmt: skip
    for rank in range(world):
        mine = [group[rank].clone() for group in vectors]
        moments = {"exp_avg": mine[0] / 2, "exp_avg_sq": mine[0] / 4} if adam else {}
        state = {
            "zero_stage": stage,
            "partition_count": world if stage == 3 else [world] * groups,
            "optimizer_state_dict" if stage == 3 else "base_optimizer_state": {
                "state": {0: {"step": step, **moments}}
            },
            "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups": mine,
        }
        torch.save(
            {"optimizer_state_dict": state}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
        if stage == 3 or not rank:
            torch.save(
                model, tag / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt"
            )
    (tag.parent / "latest").write_text(tag.name)
    return tag


def random_weights(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layer{i}.weight": torch.randn(shape, generator=generator)
        for i, shape in enumerate(shapes)
    }
