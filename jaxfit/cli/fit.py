"""`jaxfit fit`."""

import argparse

import numpy as np

from jaxfit import fitting
from jaxfit.adapters.tables import fit_table
from jaxfit.cli import compile_cache, fit_report, options, reading, writing
from jaxfit.cli.extras import find_extras, read_points
from jaxfit.cli.terminal import Exit
from jaxfit.model.formula import Formula
from jaxfit.results.fit import Fit

_FIT_OPTIONS = ("loss", "scale", "method", "starts", "tol", "max_steps")


def run(args: argparse.Namespace) -> Exit:
    writing.check_targets(args)
    model = options.read_model(args.model)
    keywords = options.common(args) | {name: getattr(args, name) for name in _FIT_OPTIONS}
    keywords["shared"] = [name.strip() for word in args.shared for name in word.split(",")]
    formulas = options.named(args.derive, "--derive", lambda text: Formula(text).text, "t=1/k")
    if args.band and not args.predict:
        raise ValueError("--band gives limits at the points of --predict; add those")
    if not 0 < args.level < 1:
        raise ValueError(f"--level is a probability, such as 0.95, not {args.level:g}")
    source = reading.read(args)
    if args.shared and isinstance(source, reading.Columns) and not args.by:
        raise ValueError("--shared joins the fits of several groups; name them with --by")
    points = read_points(args.predict, source)
    if not args.no_cache:
        compile_cache.enable()
    if isinstance(source, reading.Columns):
        fit: Fit = fit_table(model, **source.arguments, **keywords)
    else:
        fit = fitting.fit(model, **source.arguments, **keywords)

    extras = find_extras(fit, formulas, points, args)
    writing.save(args, lambda: fit_report.table(fit, extras), fit.plot)
    if args.json:
        writing.print_json(fit_report.document(fit, extras, args), source)
    else:
        writing.print_report(source, *fit_report.sections(fit, extras, args))
    return Exit.SUCCESS if np.all(fit.success) else Exit.FAILED_FITS
