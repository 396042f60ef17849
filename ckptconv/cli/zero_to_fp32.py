from functools import partial
from typing import Annotated

from typer import Option

from ckptconv.cli import options as o
from ckptconv.cli import summary
from ckptconv.commands.zero_to_fp32 import zero_to_fp32


def command(
    checkpoint_dir: Annotated[
        str, o.place("CHECKPOINT_DIR", "The folder that has `latest` in it.")
    ],
    output_dir: Annotated[str, o.place("OUTPUT_DIR", "A folder, which may exist; or one file.")],
    max_shard_size: Annotated[
        str,
        Option(
            "--max_shard_size", "--max-shard-size", metavar="SIZE", help="The most in one file."
        ),
    ] = "5GB",
    safe_serialization: Annotated[
        bool, o.flag("--safe_serialization", "Write safetensors, not .bin.")
    ] = False,
    tag: Annotated[
        str | None, Option("-t", "--tag", metavar="TAG", help="Instead of the one in `latest`.")
    ] = None,
    exclude_frozen_parameters: Annotated[
        bool, o.flag("--exclude_frozen_parameters", "Leave frozen parameters out.")
    ] = False,
    debug: Annotated[
        bool, Option("-d", "--debug", help="Accepted for the script's sake. It does nothing.")
    ] = False,
    dry_run: o.DryRun = False,
    no_sync: o.NoSync = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Stand in for DeepSpeed's zero_to_fp32.py.

    As that script does, it replaces the weights in OUTPUT_DIR without asking.

    \b
    Example:
      ckptconv zero-to-fp32 checkpoint-500 checkpoint-500 --safe_serialization
    """
    work = partial(
        zero_to_fp32, checkpoint_dir, output_dir, max_shard_size=max_shard_size,
        safe_serialization=safe_serialization, tag=tag,
        exclude_frozen_parameters=exclude_frozen_parameters, dry_run=dry_run, sync=not no_sync,
    )  # fmt: skip
    summary.write(work, None, as_json, quiet)
