"""EvalCallback's evaluations.npz, which has a row of episodes for each evaluation."""

from __future__ import annotations

from functools import cached_property

from ckptconv import limits
from ckptconv.errors import CkptconvError
from ckptconv.runs.run import Curve
from ckptconv.storage.sources import MemorySource
from ckptconv.storage.tree import File

FILE_NAME = "evaluations.npz"
REWARD = "eval/mean_reward"
# Each metric under the name that EvalCallback logs it by, with its array in that file.
_METRICS = {
    REWARD: "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
_MAX_EVALUATION_BYTES = 32 << 20


class Evaluations:
    """The file's metrics, which are read on demand."""

    def __init__(self, file: File) -> None:
        self._file = file

    def curve(self, metric: str) -> Curve:
        return self.curves.get(metric, [])

    def find_best_step(self) -> int | None:
        """Return the step at which best_model.zip was last written."""
        best = max(self.curve(REWARD), key=lambda point: point[1], default=None)
        return best[0] if best else None

    @cached_property
    def curves(self) -> dict[str, Curve]:
        try:
            return self._read()
        except (CkptconvError, KeyError, TypeError, ValueError):
            self._file.skip_with_warning(
                f"{self._file.label} cannot be read, so the run has no metrics."
            )
            return {}

    def _read(self) -> dict[str, Curve]:
        from ckptconv.core.arrays import to_numpy
        from ckptconv.formats.npz import read_npz

        data = self._file.store.read_snapshot(self._file.path, _MAX_EVALUATION_BYTES)
        arrays = read_npz(MemorySource(data))
        unpacked = sum(array.nbytes for array in arrays.values())
        limits.check(self._file.label, "bytes of evaluations", unpacked, _MAX_EVALUATION_BYTES)
        steps = to_numpy(arrays["timesteps"]).astype(int).reshape(-1).tolist()
        rows = {metric: to_numpy(arrays[key]) for metric, key in _METRICS.items() if key in arrays}
        curves = {}
        for metric, episodes in rows.items():
            means = episodes.astype(float).reshape(len(episodes), -1).mean(axis=1)
            curves[metric] = list(zip(steps, means.tolist(), strict=True))
        return curves
