"""Reading tensors from Python, against the safetensors library, in processor time.

python -m benchmarks.reading runs it, so that the process that starts the others stays small.
"""

import subprocess
import time
import timeit

from benchmarks.measure import build, script, show

_NAME = "model.layers.0.mlp.up_proj.weight"


def against_safetensors():
    build("torch_file", "large.bin", 16)
    build("many_tensors", "many.bin", 3000)
    subprocess.run(script("reading"), check=True)


def _race(work, ours, theirs):
    times = [
        min(timeit.repeat(side, timer=time.process_time, number=1, repeat=5))
        for side in (ours, theirs)
    ]
    text = " | ".join(f"{seconds * 1e3:8.2f} ms" for seconds in times)
    show(work, f"{text} | {times[0] / times[1]:4.1f} times its time")


def main():
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    import ckptconv

    torch.set_num_threads(1)
    for name in ("large", "many"):
        save_file(torch.load(f"{name}.bin"), f"{name}.safetensors")
    ckptconv.convert("large.bin", "own.safetensors", sync=False)

    def ours(path, key=None):
        tensor = ckptconv.open(f"{path}.safetensors").models["model"][_NAME]
        return (tensor if key is None else tensor[key]).torch()

    def theirs(key=...):
        with safe_open("large.safetensors", "pt") as file:
            return file.get_slice(_NAME)[key].clone()  # or its pages would never be read

    def load_all(path):
        with safe_open(path, "pt") as file:
            return [file.get_tensor(name).clone() for name in file.offset_keys()]

    rows = slice(100, 200)
    assert torch.equal(ours("large"), theirs()) and torch.equal(ours("own", rows), theirs(rows))
    _race("one tensor", lambda: ours("large"), theirs)
    _race("the same from our own file, verified", lambda: ours("own"), theirs)
    _race("100 rows", lambda: ours("own", rows), lambda: theirs(rows))
    for work, path in (("1 GB", "large.safetensors"), ("3,000 small tensors", "many.safetensors")):
        _race(
            f"load_state_dict of {work}",
            lambda path=path: ckptconv.load_state_dict(path),
            lambda path=path: load_all(path),
        )


if __name__ == "__main__":
    main()
