"""The text of policy.c and policy.h."""

from __future__ import annotations

import re
from importlib import resources
from textwrap import indent

from ckptconv.core.policy_files import C_HEADER, C_SOURCE
from ckptconv.errors import UnsupportedError
from ckptconv.policy.backends.c import acting
from ckptconv.policy.backends.c.body import Body
from ckptconv.policy.backends.c.memory import SCRATCH
from ckptconv.policy.backends.options import C_PREFIX, DEFAULT_C_PREFIX
from ckptconv.policy.program import PolicyProgram

_MAX_NUMBERS = 20_000_000  # each takes 17 bytes of source, and far more in the compiler
_FUNCTION_NAME = re.compile(r"^static \w+ (\w+)\(", re.MULTILINE)
_HEADER = """\
/* A trained policy, in C99. Compile {source} with your program, and link with libm.

       {name}_state state;
       {name}_reset(&state);                            at the start of each episode
       {name}_act(&state, obs, reward, mask, action);   at each step
*/

#ifndef {NAME}_H_INCLUDED
#define {NAME}_H_INCLUDED

#ifdef __cplusplus
extern "C" {{
#endif

/* The observation and the action are floats in C order: a Dict's parts by sorted key, a Tuple's in
   turn, and a Discrete as its number. README.md says which part is which. */
{sizes}
/* All the memory that acting needs, besides a little stack. Each running episode needs one. */
typedef struct {{
{members}}} {name}_state;

void {name}_reset({name}_state *state);

/* Write the greedy action, and return 0. For an observation that has a NaN, or a choice that
   doesn't exist, or for which the network gives NaN, change nothing and return -1.

   `reward` came with `obs`; {use_of_reward}.
   {use_of_mask}. */
int {name}_act({name}_state *state, const float *obs, float reward,
{alignment}const unsigned char *mask, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""
_SOURCE = """\
/* A trained policy, written by ckptconv. {header} says how to use it.
   The weights come first, and the function that acts is at the end. */

#include "{header}"

#include <math.h>
#include <stddef.h>

{definitions}
void {name}_reset({name}_state *state)
{{
{clearing}}}

int {name}_act({name}_state *state, const float *obs, float reward,
{alignment}const unsigned char *mask, float *action)
{{
{statements}
    return 0;
}}
"""


def write(program: PolicyProgram, prefix: str = DEFAULT_C_PREFIX) -> dict[str, bytes]:
    if not C_PREFIX.fullmatch(prefix):
        raise ValueError("its prefix is not a C identifier")
    if sum(tensor.numel for tensor in program.tensors.values()) > _MAX_NUMBERS:
        raise UnsupportedError(
            f"{program.label} has more than {_MAX_NUMBERS:,} numbers, which is too many for --c. "
            "Use --onnx."
        )
    body = acting.write_body(program)
    names = {
        "name": prefix,
        "NAME": prefix.upper(),
        "source": C_SOURCE,
        "header": C_HEADER,
        "alignment": " " * len(f"int {prefix}_act("),
    }
    header = _HEADER.format(**names, **_make_header_fields(program, body, prefix.upper()))
    source = _SOURCE.format(**names, **_make_source_fields(program, body))
    return {C_SOURCE: source.encode("ascii"), C_HEADER: header.encode("ascii")}


def _make_header_fields(program: PolicyProgram, body: Body, macro: str) -> dict[str, str]:
    sizes = _make_macros(f"{macro}_OBS", acting.list_flat_parts(program, "observation"))
    sizes += _make_macros(f"{macro}_ACTION", acting.list_flat_parts(program, "action"))
    use_of_mask = "`mask` is for policies that were trained with one: pass NULL"
    if "mask" in program.spec:
        sizes += f"#define {macro}_MASK_SIZE {program.value(program.spec['mask']['name']).size}\n"
        use_of_mask = "`mask` is nonzero for each action that is allowed. NULL allows them all"

    states = acting.make_state_members(program).values()
    members = [f"{buffer.type} {buffer.name}[{buffer.size}];" for buffer in states]
    for type, scratch in body.scratch.items():
        if scratch.size or type == "float":  # C has no empty structs
            member = f"{type} {SCRATCH[type]}[{scratch.size or 1}];"
            members.append(f"{member} /* holds nothing from one step to the next */")
    uses_reward = program.spec["uses_reward"]
    return {
        "sizes": sizes,
        "members": _indent_lines(members),
        "use_of_reward": "this policy uses it" if uses_reward else "this policy ignores it",
        "use_of_mask": use_of_mask,
    }


def _make_macros(name: str, parts: list[acting.FlatPart]) -> str:
    lines = [f"#define {name}_SIZE {sum(part.value.size for part in parts)}\n"]
    for number, part in enumerate(parts):
        shape = " x ".join(map(str, part.value.shape)) or "1"
        lines.append(f"#define {name}_OFFSET_{number} {part.offset} /* {shape} */\n")
    return "".join(lines)


def _make_source_fields(program: PolicyProgram, body: Body) -> dict[str, str]:
    statements = "\n".join(line for line in body.lines if not line.startswith("/*"))
    unused = [name for name in ("state", "reward", "mask") if not _uses_name(statements, name)]
    opening = [f"(void){name};" for name in unused]
    clearing = []
    for member in acting.make_state_members(program).values():
        clearing.append(f"for (int i = 0; i < {member.size}; i++)")
        clearing.append(f"    state->{member.name}[i] = 0;")
    return {
        "definitions": "\n".join([*body.tables.definitions, *_select_kernels(statements)]),
        "clearing": _indent_lines(clearing or ["(void)state; /* this policy remembers nothing */"]),
        "statements": _indent_lines([*opening, *body.lines]).lstrip("\n").rstrip(),
    }


def _select_kernels(statements: str) -> list[str]:
    """Return only the kernels that are called, since compilers warn about unused functions."""
    text = resources.files(__package__).joinpath("kernels.c").read_text("ascii")
    _, *kernels = text.split("\n\n\n")
    needed: list[str] = []
    for kernel in reversed(kernels):
        (name,) = _FUNCTION_NAME.findall(kernel)
        if any(f"{name}(" in caller for caller in [statements, *needed]):
            needed.insert(0, kernel.strip() + "\n")
    return needed


def _uses_name(statements: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", statements) is not None


def _indent_lines(lines: list[str]) -> str:
    return indent("".join(f"{line}\n" for line in lines), "    ")
