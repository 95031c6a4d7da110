"""Learn to generate scikit-learn's handwritten digits, or new rows for your own table.

python examples/digits.py [TABLE] [--columns NAME ...] [--rows N] [--output FOLDER]

A table is a CSV or TSV file of numbers, with a header. Needs the extra ``jax``, and scikit-learn
for the digits (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import argparse
import io
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pymc_moments as pmm
from pymc_moments.common import check_count


def read_table(path, columns=None, *, skip=0, decimal=".", encoding="utf-8-sig"):
    """Return the table as numbers, or name the cell that is not one."""
    lines = path.read_text(encoding=encoding).splitlines()
    while skip < len(lines) and not lines[skip].strip(" ,;\t"):
        skip += 1
    separator = max(",;\t|", key="".join(lines[skip : skip + 1]).count)
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            skiprows=skip,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{str(error).strip()}. Every line needs as many cells as the header, on line "
            f"{skip + 1}. Use --skip for titles above the header."
        ) from None
    cells = cells.fillna("").map(str.strip).set_axis(cells.index + skip + 1)  # by line number
    cells = cells.loc[cells.ne("").any(axis=1), cells.ne("").any(axis=0)]
    if len(cells) < 2:
        raise ValueError(f"{path} needs a header and rows of numbers, but has {len(cells)} lines.")
    header = cells.iloc[0]
    if to_numbers(header, decimal).notna().all() and not columns:
        raise ValueError(
            f"Line {header.name} holds numbers, not names. Add a header or, if those are the "
            "names, list them with --columns."
        )
    names = columns or header.tolist()
    if unclear := [name for name in names if not name or header.eq(name).sum() != 1]:
        raise ValueError(
            f"Each column needs a name of its own, but {unclear} are blank, repeated or absent on "
            f"line {header.name}: {header.tolist()}. Use --columns, or --skip for titles."
        )
    cells = cells.iloc[1:].set_axis(header.tolist(), axis=1)[names]
    table = cells.apply(to_numbers, decimal=decimal)
    for row, column in np.argwhere(~np.isfinite(table.to_numpy(dtype=float)))[:1]:
        raise ValueError(
            f"Line {cells.index[row]}, column {names[column]!r}: {cells.iat[row, column]!r} is not "
            "a plain number. Correct or delete that line, choose other --columns, or set --decimal."
        )
    return table.reset_index(drop=True)


def to_numbers(cells, decimal):
    # Swapping the marks turns a thousands separator into an error, never into a decimal point.
    marks = str.maketrans(f"{decimal}.−", f".{decimal}-")
    return pd.to_numeric(cells.str.translate(marks), errors="coerce")


def draw_digits(real, generated, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    grid = figure.subplots(1, 2, gridspec_kw={"wspace": 0.12})
    panels = {"Handwritten": real, "Generated": generated}
    for axes, (title, images) in zip(grid, panels.items(), strict=True):
        tiles = np.pad(images[:48], [(0, 0), (1, 1), (1, 1)]).reshape(6, 8, 10, 10)
        axes.imshow(tiles.swapaxes(1, 2).reshape(60, 80), cmap="gray_r")
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


def run(args):
    check_count("--rows", args.rows)
    if args.table is None:
        from sklearn.datasets import load_digits

        data = load_digits().images
    else:
        options = {name: getattr(args, name) for name in ("skip", "decimal", "encoding")}
        data = read_table(args.table, args.columns, **options)
    args.output.mkdir(parents=True, exist_ok=True)

    fit = pmm.fit_generator(data, n_steps=args.steps, random_seed=args.seed)
    print(fit)

    if args.table is None:
        result = args.output / "digits.png"
        draw_digits(data, fit.sample(48, random_seed=args.seed), result)
    else:
        result = args.output / f"{args.table.stem}_generated.csv"
        rows = fit.sample(args.rows, random_seed=args.seed)
        rows.to_csv(result, index=False)
        both = {"data": data.agg(["mean", "std"]), "generated": rows.agg(["mean", "std"])}
        print(pd.concat(both).T.to_string(float_format="{:.4g}".format))
    fit.save(result.with_suffix(".npz"))
    print(f"Wrote {result} and the generator, {result.with_suffix('.npz')}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="use only these")
    parser.add_argument("--skip", type=int, default=0, help="lines above the header")
    parser.add_argument("--decimal", choices=[".", ","], default=".")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--rows", type=int, default=1000, help="how many to generate")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--output", type=Path, default=Path("output"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    try:
        run(args)
    except UnicodeError:
        parser.exit(1, f"error: {args.table} is not {args.encoding} text. Set --encoding.\n")
    except (OSError, ValueError, LookupError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
