"""python -m tests.fuzz SECONDS [PARSER ...] fuzzes our parsers with atheris, from fixtures/.

Any exception but our own, a run of over 10 s and more than 1 GB of memory are failures. The input
that caused one is left in build/fuzz/, and `python -m tests.fuzz 0 PARSER FILE` runs it again.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A parser: the files that it starts from. Each takes the place of the first inside that case.
TARGETS = {
    "pickle": [
        "rllib-old-filter-2.10/**/policy_state.pkl",
        "rllib-old-lstm-2.20/**/policy_state.pkl",
        "rllib-old-filter-1.13/**/checkpoint-1",
    ],
    "connectors": [
        "rllib-new-ppo-lstm-prev-2.42/**/env_to_module_connector/class_and_ctor_args.pkl"
    ],
    "torch": [
        "torch-nested/input/*",
        "torch-dtypes-views/input/*",
        "torch-legacy/input/*",
        "torch-script/input/*",
        "torch-module/input/*",
    ],
    "msgpack": ["rllib-old-msgpack-2.10/**/policy_state.msgpck"],
    "safetensors": ["hf-tied/input/model.safetensors"],
    "config": ["hf-tied/input/config.json"],
    "deepspeed": ["zero-stage2-aligned-buffers/**/*model_states.pt"],
    "dcp": ["fsdp-dcp/**/.metadata"],
    "logs": ["tune-pbt-2.10/input/*00001*/progress.csv", "tune-pbt-2.10/input/*00001*/result.json"],
}


def fuzz(name, arguments):
    import shutil

    import atheris

    with atheris.instrument_imports(include=["ckptconv"]):
        import ckptconv
        import ckptconv.pipeline.policy_folders
    from ckptconv.storage.checksums import Checked
    from tests.support.cases import case

    Checked.expect = lambda self, crc: None  # or no change would get past a zip's CRC
    warnings.simplefilter("ignore")
    seeds = [
        next(case(p.partition("/")[0]).folder.glob(p.partition("/")[2])) for p in TARGETS[name]
    ]
    one, corpus = case(TARGETS[name][0].partition("/")[0]), ROOT / "build" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        data = seed.read_bytes()
        (corpus / f"seed{index}").write_bytes(data[:6000] if name == "logs" else data)
    scratch = Path(shutil.copytree(one.folder, Path(os.environ["TMPDIR"], "case")))
    targets = [
        scratch / seed.relative_to(one.folder) for seed in (seeds if name == "logs" else seeds[:1])
    ]
    source = targets[0].parent if name == "logs" else scratch / one.spec["source"]
    for records in scratch.glob("input/experiment_state*"):
        records.unlink()
    for checkpoint in source.glob("checkpoint_*") if name == "logs" else ():
        shutil.rmtree(checkpoint)

    def attempt(data):
        for target in targets:
            target.write_bytes(data)
        with contextlib.suppress(ckptconv.CkptconvError):
            ckptconv.inspect(source, check=name in ("torch", "msgpack", "safetensors"))
            if name in ("config", "deepspeed", "safetensors"):
                ckptconv.convert(source, scratch / "out", force=True, sync=False)

    options = [
        "-timeout=10",
        "-rss_limit_mb=1000",
        f"-artifact_prefix={corpus}-",
        "-verbosity=0",
        "-print_final_stats=1",
    ]
    atheris.Setup(
        [sys.argv[0], *options, *(arguments or [f"-max_total_time={sys.argv[1]}", str(corpus)])],
        attempt,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    if os.environ.get("FUZZING"):
        fuzz(sys.argv[2], sys.argv[3:])
    failed = []
    for parser in [name for name in sys.argv[2:] if name in TARGETS] or TARGETS:
        files = [name for name in sys.argv[2:] if name not in TARGETS]
        print(f"fuzzing {parser}", flush=True)
        with tempfile.TemporaryDirectory() as folder:  # libFuzzer exits without cleaning up
            command = [sys.executable, "-m", "tests.fuzz", sys.argv[1], parser, *files]
            if subprocess.run(
                command, env=os.environ | {"FUZZING": "1", "TMPDIR": folder}
            ).returncode:
                failed.append(parser)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
