"""A policy in C: its speed against onnxruntime, and its size on a Cortex-M4."""

import re
import subprocess
import timeit
from pathlib import Path

from benchmarks.measure import OURS, cost, show

_CALLS = 20_000
_TIMING = f"""#include <stdio.h>
#include <time.h>
#include "policy.h"
int main(void) {{
    static policy_state state;
    float obs[POLICY_OBS_SIZE] = {{0.1f, -0.2f, 0.05f, 0.3f}}, action[POLICY_ACTION_SIZE];
    double best = 1e9;
    for (int round = 0; round < 9; round++) {{
        clock_t began = clock();
        for (int call = 0; call < {_CALLS}; call++)
            policy_act(&state, obs, 0.0f, NULL, action);
        double seconds = (double)(clock() - began) / CLOCKS_PER_SEC / {_CALLS};
        best = seconds < best ? seconds : best;
    }}
    printf("%g %g", action[0], best);
}}
"""
_FIRMWARE = """#include "policy.h"
policy_state state;
float obs[POLICY_OBS_SIZE], action[POLICY_ACTION_SIZE];
void _start(void) { policy_reset(&state); policy_act(&state, obs, 0.0f, 0, action); }
"""
_CORTEX_M4 = "-Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -nostartfiles"


def against_onnxruntime():
    from stable_baselines3 import PPO

    for width in (64, 256):
        name = f"mlp{width}"
        PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [width] * 2}, seed=0).save(name)
        cost([OURS, "extract-policy", f"{name}.zip", name, "--c", "--onnx"])
        (action, ours), (wanted, theirs) = _in_c(name), _in_onnxruntime(name)
        assert action == wanted
        times = f"{ours * 1e6:6.2f} us | {theirs * 1e6:6.2f} us | {theirs / ours:5.1f} times faster"
        show(f"one action of a 2 x {width} MLP", times)
        show("the same on a Cortex-M4", _sizes_on_a_cortex_m4(name))


def _output_of(*command):
    return subprocess.check_output(command, text=True)


def _in_c(folder):
    Path("timing.c").write_text(_TIMING)
    _output_of(
        "gcc", "-O3", "-march=native", f"-I{folder}", "timing.c", f"{folder}/policy.c", "-lm"
    )
    return map(float, _output_of("./a.out").split())


def _in_onnxruntime(folder):
    """A bare session on one thread, which is its quickest way for one row, called from Python."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/policy.onnx", options)
    feed = {"obs": np.float32([[0.1, -0.2, 0.05, 0.3]])}
    timings = timeit.repeat(lambda: session.run(["action"], feed), number=_CALLS, repeat=9)
    return session.run(["action"], feed)[0].item(), min(timings) / _CALLS


def _sizes_on_a_cortex_m4(folder):
    """The stack is that of all of the policy's functions together, which is an upper bound."""
    Path("firmware.c").write_text(_FIRMWARE)
    sources = [f"-I{folder}", "firmware.c", f"{folder}/policy.c", "-lm", "-o", "firmware"]
    _output_of("arm-none-eabi-gcc", *_CORTEX_M4.split(), "-fstack-usage", *sources)
    code, data, zeroed = map(int, _output_of("arm-none-eabi-size", "firmware").split()[6:9])
    stack = sum(map(int, re.findall(r"\t(\d+)\t", Path("firmware-policy.su").read_text())))
    return f"{code + data:,} bytes of flash, {data + zeroed:,} of RAM, {stack} of stack"
