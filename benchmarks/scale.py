"""How time and memory grow."""

from pathlib import Path

from benchmarks.measure import OURS, build, cost, medians, remove, script, show
from benchmarks.speed import convert


def _show(work, found):
    show(work, f"{found.seconds:6.2f} s {found.megabytes:4.0f} MB")


def _peaks(layers, elements):
    def peak(source, target, *flags, keep=False):
        megabytes = cost(convert(source, target, *flags)[0]).megabytes
        remove(*[] if keep else [target])
        return megabytes

    found = {}
    for stage in (2, 3):
        remove("zero")
        build("blank_zero_run", "zero", stage, 2, layers * 9, elements // (layers * 9) // 4 * 4)
        found[f"ZeRO-{stage} to fp32"] = peak("zero", "out.safetensors")
    found["ZeRO-3 to bf16"] = peak("zero", "out.safetensors", "--dtype", "bf16")
    remove("zero")
    build("column_shards", "dcp", layers)
    found["DCP to .pt"] = peak("dcp", "out.pt")
    remove("dcp")
    build("torch_file", "in.bin", layers)
    build("lora", ".", layers)
    found[".bin to safetensors"] = peak("in.bin", "base/model.safetensors", keep=True)
    found["safetensors to .bin"] = peak("base/model.safetensors", "out.bin")
    found["LoRA merge"] = peak("adapter", "out", "--base", "base", "--merge-lora")
    remove("in.bin", "base", "adapter")
    return found


def memory():
    small, large = _peaks(16, 252_000_000), _peaks(211, 2_520_000_000)
    for work in small:
        show(
            work,
            f"{small[work]:4.0f} MB at 1 GB | {large[work]:4.0f} MB at 10 GB |"
            f" {large[work] / small[work] - 1:+.0%}",
        )


def counts():
    for world in (128, 512):
        build("blank_zero_run", f"ranks{world}", 3, world, 1000, world * 256)
        _show(
            f"{world} ranks with 1,000 tensors each",
            *medians(convert(f"ranks{world}", "out.safetensors"), repeats=3),
        )
        cost(script("peers", "has_marks", "out.safetensors", world, 1000))
    for count in (25_000, 100_000):
        build("many_tensors", "many.pt", count)
        _show(
            f"{count:,} tensors, .pt to safetensors",
            *medians(convert("many.pt", "out.safetensors"), repeats=3),
        )
        _show(
            f"{count:,} tensors, safetensors to .pt",
            *medians(convert("out.safetensors", "out.pt"), repeats=3),
        )
        cost(script("peers", "agree", "out.pt", "many.pt", 0))
    build("tune_run", "tune", 500, 104)
    _show("listing a Tune run of 500 trials", *medians(([OURS, "inspect", "tune"], None)))
    mistyped = [OURS, "inspect", "tune", "--best", "episode_rewad_mean", "--mode", "max"]
    _show("the same, with a mistyped metric", cost(mistyped, exits=2))
    build("blank_zero_run", "zero", 3, 1, 1, 1_100_000_000)
    _show("one tensor of 4.4 GB to .pt, synced", cost([OURS, "convert", "zero", "large.pt"]))
    cost(script("peers", "has_marks", "large.pt", 1, 1))


def limits():
    build("bombs", "bombs")
    for path in sorted(Path("bombs").iterdir()):
        _show(f"refusing: {path.name}", cost(convert(path, "out.pt")[0], exits=3))
