"""--code for RLlib's new API: the user's RLModule, or a built-in one with the user's catalog."""

from __future__ import annotations

from functools import partial
from typing import Any

from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.rl_module import RLModule

from ..build_request import BuildRequest
from ..live import LiveNetwork, load_strictly
from .rllib_live import LiveModule

_OPTIONAL_BUFFERS = ("log_std_clip_param_const",)  # a buffer that the heads of an older Ray lack


def build(build_request: BuildRequest) -> LiveNetwork:
    code = build_request.code
    assert code is not None
    module_class = build_request.find_class(build_request.get_class_name("class"))
    catalog = build_request.find_class(build_request.get_class_name("catalog"))
    chosen = code.get_named_class()
    if isinstance(chosen, type) and issubclass(chosen, Catalog):
        catalog = chosen
    elif chosen:
        module_class = chosen

    def build_module(cls: Any) -> LiveNetwork:
        if catalog is None and build_request.get_class_name("catalog"):
            return code.build_matching_class(Catalog, partial(_build_with, build_request, cls))
        return _build_with(build_request, cls, catalog)

    if module_class is None:
        return code.build_matching_class(RLModule, build_module)
    return build_module(module_class)


def _build_with(build_request: BuildRequest, module_class: Any, catalog: Any) -> LiveNetwork:
    module = module_class(
        observation_space=build_request["observation_space"],
        action_space=build_request["action_space"],
        inference_only=bool(build_request["inference_only"]),
        model_config={**(build_request["model_config"] or {}), **build_request.arguments},
        **({"catalog_class": catalog} if catalog else {}),
    )
    load_strictly(module, build_request.weights, optional=_OPTIONAL_BUFFERS)
    live = LiveModule(module)
    if catalog:
        live.settings["catalog"] = catalog.__name__
    return live
