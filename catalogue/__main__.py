"""Write the catalogue.  python -m catalogue PYTHON... [--only TYPE...]

Each PYTHON has a release of transformers 4, whose configs are compared with those of version 5.
"""

import argparse
import json
import multiprocessing
from functools import partial

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from catalogue import rows, rules
from catalogue.building import watching_transformers
from catalogue.old_keys import defaults_in
from ckptconv.hf.catalogue import FILE

_classes = {}  # filled before the workers are forked


def _rows_of(old_defaults, model_type):
    return rows.type_rows(model_type, _classes, old_defaults)


def _lines(catalogue):
    """A line for each row. Names that an earlier class has too are given as that class's name."""
    first_with = {}
    for key, row in sorted(catalogue.items()):
        if key.startswith("class ") and "names" in row:
            first = first_with.setdefault(json.dumps(row["names"]), key.removeprefix("class "))
            if key != f"class {first}":
                row = row | {"names": first}
        yield f"{key}\t{json.dumps(row, separators=(',', ':'))}\n"


def _existing_rows():
    rows = {}
    with open(FILE) as file:
        for key, _, text in (line.partition("\t") for line in file):
            row = rows[key] = json.loads(text)
            if key.startswith("class ") and isinstance(row.get("names"), str):
                row["names"] = rows[f"class {row['names']}"]["names"]
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    parser.add_argument("--only", nargs="+", metavar="TYPE", help="keep the other types' rows")
    options = parser.parse_args()
    rows.quieten()
    torch.set_num_threads(1)
    _classes.update(rows.classes_in(rows.all_packages()))

    catalogue = _existing_rows() if options.only else {}
    catalogue["about transformers"] = transformers.__version__
    catalogue["about tokenizers"] = rows.tokenizer_files()
    catalogue["rules legacy"] = rules.rules_named("legacy")
    observe = partial(_rows_of, defaults_in(options.pythons))
    with watching_transformers(), multiprocessing.get_context("fork").Pool() as pool:
        for found in pool.imap(observe, options.only or CONFIG_MAPPING_NAMES):
            catalogue |= found
    with open(FILE, "w") as file:
        file.writelines(_lines(catalogue))
    classes = [row for key, row in catalogue.items() if key.startswith("class ")]
    built = sum("names" in row for row in classes)
    print(f"{len(CONFIG_MAPPING_NAMES)} model types; {built} of their {len(classes)} classes build")


if __name__ == "__main__":
    main()
