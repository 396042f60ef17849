"""python -m benchmarks [GROUP ...]

With no names, all of GROUPS, which need 35 GB of disk. BENCH_DIR says where the files go.
"""

import compileall
import os
import sys
import tempfile

from benchmarks import arithmetic, bucket, control_loop, in_c, race, reading, scale, speed
from tests.support.cases import ROOT

GROUPS = {
    "cp": speed.against_cp,
    "transposed": speed.transposed,
    "experts": speed.experts,
    "megatron": speed.megatron,
    "gguf": speed.to_gguf,
    "qwen": speed.qwen3_5_to_gguf,
    "speed": speed.conversions,
    "finetunes": speed.fine_tunes,
    "startup": speed.startup,
    "arithmetic": arithmetic.on_weights,
    "policies": arithmetic.on_policies,
    "loop": control_loop.on_every_back_end,
    "reading": reading.against_safetensors,
    "memory": scale.memory,
    "scale": scale.counts,
    "limits": scale.limits,
    "race": race.against_rclone,
    # These two come after the others, since they make this process large.
    "bucket": bucket.convert_in_a_bucket,
    "c": in_c.against_onnxruntime,
}

compileall.compile_dir(ROOT / "ckptconv", quiet=1)
os.environ.update(PYTHONPATH=str(ROOT), DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
for name in sys.argv[1:] or GROUPS:
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
        os.chdir(folder)
        GROUPS[name]()
        os.chdir(ROOT)
