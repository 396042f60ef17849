"""policy.c. test_episodes.py plays every fixture's episodes in it too."""

import json
import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import ckptconv
from ckptconv.policy.backends.c import operations
from ckptconv.policy.runtime.policy import NUMPY
from tests.policy.folders import CARTPOLE, FILTERED, MULTI_AGENT, RECURRENT, episodes_of, extract
from tests.policy.test_episodes import STOCK, UNRECORDED
from tests.support import sb3
from tests.support.cases import ROOT, assert_close, case
from tests.support.compiled import InC, compile_c

MAIN = """#include <stdlib.h>
#include "policy.h"
int main(void) {
    policy_state *state = malloc(sizeof *state);
    float *obs = calloc(POLICY_OBS_SIZE, 4), *action = calloc(POLICY_ACTION_SIZE, 4);
    int failures = 0;
    policy_reset(state);
    for (int step = 0; step < 3; step++)
        failures += policy_act(state, obs, 1.0f, NULL, action);
    free(state), free(obs), free(action);
    return failures;
}
"""
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def test_every_primitive_has_its_c():
    assert operations.OPERATIONS.keys() == NUMPY.keys()


def test_the_example_plays_cartpole():
    extract(CARTPOLE, c=True)
    compile_c("-O2", "-Iout", ROOT / "examples/cartpole.c", "out/policy.c", "-lm", "-o", "play")
    assert subprocess.check_output("./play", text=True) == "CartPole return: 500 of 500\n"


def test_a_refused_observation_leaves_the_state_as_it_was():
    policy, steps = InC(extract(RECURRENT, c=True)), episodes_of(RECURRENT)[0]
    policy.reset()
    for step in steps:
        assert policy.act(np.float32(step["obs"]) * math.nan) is None
        assert_close(policy.act(step["obs"], step["reward"]), step["action"])


@pytest.mark.parametrize("choice", [-1, 7, 1.5])
def test_a_choice_that_does_not_exist_is_refused(choice):
    assert InC(extract("rllib-new-dqn-plain-2.61", c=True)).act(choice) is None


def test_a_mask_is_obeyed():
    env = sb3.toy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    sb3.build("MaskablePPO", env).save("model.zip")
    ckptconv.extract_policy("model.zip", "out", c=True)
    policy = InC("out")
    assert [policy.act([0.3, 0.1], mask=mask)[0] for mask in np.eye(3)] == [0, 1, 2]


def test_two_policies_share_a_program_and_have_no_global_state():
    extract(CARTPOLE, "a", c_prefix="cart")
    extract(RECURRENT, "b", c_prefix="arm")
    Path("main.c").write_text(
        '#include "a/policy.h"\n#include "b/policy.h"\n'
        "int main(void) { cart_state a; arm_state b; cart_reset(&a); arm_reset(&b);"
        " return CART_OBS_SIZE - 4; }\n"
    )
    compile_c("main.c", "a/policy.c", "b/policy.c", "-lm", "-o", "both")
    subprocess.run("./both", check=True)
    compile_c("-c", "b/policy.c")
    symbols = re.findall(r" (\w) (\w+)", subprocess.check_output(["nm", "policy.o"], text=True))
    assert {kind for kind, _ in symbols} <= set("rtTU")
    assert {name for kind, name in symbols if kind == "T"} == {"arm_act", "arm_reset"}
    assert not any("alloc" in name for _, name in symbols)


def test_no_text_of_a_checkpoint_reaches_the_source():
    env = sb3.toy(spaces.Dict({"*/ marker": spaces.Box(-1, 1, (2,))}), spaces.Discrete(2))
    sb3.build("PPO", env, "MultiInputPolicy").save("model.zip")
    ckptconv.extract_policy("model.zip", "out", c=True)
    text = Path("out/policy.c").read_text() + Path("out/policy.h").read_text()
    assert "marker" not in text and "mlp_extractor" not in text
    assert "marker" in Path("out/README.md").read_text()


def test_a_prefix_is_a_name_wherever_it_comes_from(cli):
    said = cli("extract-policy", case(FILTERED).source, "bad", "--c-prefix", "a;b", exits=2).err
    assert "a;b is not a valid C name" in said
    manifest = Path(extract(FILTERED, c=True), "policy.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"c": {"prefix": "a;b"}}))
    assert "its prefix is not a C identifier" in cli("extract-policy", "out", "again", exits=4).err


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_it_is_clean_in_clang_under_the_sanitizers_and_for_a_cortex_m4(name):
    one = case(name)
    acting = next(key for key, model in one.models.items() if "episodes" in model)
    settings = UNRECORDED.get(name, one.settings)
    extract(name, c=True, policy=one.name_of(acting), settings=settings, **one.choice)
    Path("main.c").write_text(MAIN)
    sources = ["-Iout", "main.c", "out/policy.c", "-lm"]
    compile_c("-O2", *sources, compiler="clang")
    compile_c("-O3", *sources)
    compile_c("-Os", *CORTEX_M4, "--specs=nosys.specs", *sources, compiler="arm-none-eabi-gcc")
    compile_c("-fsanitize=address,undefined", "-fno-sanitize-recover=all", *sources)
    subprocess.run("./a.out", check=True)


@pytest.mark.parametrize("prefix", ["bot", None])
def test_a_teams_policies_get_a_prefix_each(prefix):
    extract(MULTI_AGENT, c=True, c_prefix=prefix)
    headers = "".join(path.read_text() for path in Path("out").glob("*/policy.h"))
    assert all(f"int {prefix or 'policy'}_{number}_act(" in headers for number in (0, 1))
    compile_c("-shared", "-fPIC", *Path("out").glob("*/policy.c"), "-lm", "-o", "team.so")
