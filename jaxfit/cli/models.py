"""`jaxfit models`."""

import argparse
import json
from typing import Any

from jaxfit import models
from jaxfit.cli.options import read_model
from jaxfit.cli.terminal import Exit, aligned


def run(args: argparse.Namespace) -> Exit:
    catalog: dict[str, Any] = {**models.catalog(), "polynomial:2": models.polynomial(2)}
    if args.name:
        catalog = {args.name: read_model(args.name)}
        if isinstance(catalog[args.name], str):
            raise ValueError(f"{args.name!r} is a formula; give the name of a built-in model")
    entries = {
        name: {"formula": model.formula, "parameters": model.names, "derived": list(model.derived)}
        for name, model in catalog.items()
    }
    if args.json:
        print(json.dumps(entries, indent=2))
    elif args.name:
        fields = entries[args.name].items()
        print(aligned([(k, v if k == "formula" else ", ".join(v)) for k, v in fields if v], 2))
    else:
        print(aligned([(name, entry["formula"]) for name, entry in entries.items()], 2))
        print("\nA polynomial takes any degree. 'jaxfit models NAME' shows a model's parameters.")
    return Exit.SUCCESS
