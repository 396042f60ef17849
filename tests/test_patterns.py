import gc
import importlib
import re
from pathlib import Path

import pytest

import ckptconv
from ckptconv.patterns import Pattern

PACKAGE = Path(ckptconv.__file__).parent


def test_a_pattern_is_compiled_on_first_use():
    broken = Pattern("(")
    with pytest.raises(re.error):
        broken.fullmatch("")


def test_every_constant_pattern_compiles():
    """Importing a module doesn't show that."""
    for file in PACKAGE.rglob("*.py"):
        if "Pattern(" in file.read_text(encoding="utf-8"):
            parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    gc.collect()
    patterns = [thing for thing in gc.get_objects() if type(thing) is Pattern]
    assert len(patterns) > 100
    assert all(pattern.compiled.pattern == pattern.pattern for pattern in patterns)
