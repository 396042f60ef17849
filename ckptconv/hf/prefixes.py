"""The prefix of a backbone, such as `model.`, which a base may have or lack."""

from collections.abc import Collection, Mapping

from ckptconv.core.tensor import Tensor


def aligned(base: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """The base's tensors, with the backbone's prefix if `names` have it and without if not."""
    if not base or 2 * sum(name in base for name in names) > len(names):
        return dict(base)
    options = [dict(base)]
    for prefix in {name.partition(".")[0] + "." for name in names}:
        heads = {n: t for n, t in base.items() if n == "lm_head.weight"}
        options.append({prefix + n: t for n, t in base.items() if n not in heads} | heads)
    for prefix in {name.partition(".")[0] + "." for name in base}:
        options.append({n[len(prefix) :]: t for n, t in base.items() if n.startswith(prefix)})
    return max(options[:100], key=lambda option: sum(name in option for name in names))
