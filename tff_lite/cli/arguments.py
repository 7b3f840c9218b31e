"""The command's flags. They keep the library's names, so that its errors can point at them."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tff_lite

DATA_SETS = ("digits", "synthetic", "mnist", "fashion_mnist", "emnist", "shakespeare", "cifar100")
MODELS = ("linear", "mlp", "cnn", "resnet")
READ_OPTIONS = ("text", "exclude", "drop_missing", "delimiter", "decimal", "encoding", "skip_rows")

_EXAMPLES = """examples:
  tff-lite train digits
  tff-lite train patients.csv --client hospital --label outcome --baselines
  tff-lite train fashion_mnist --alpha 0.5 --algorithm scaffold --output runs/long --resume
  tff-lite evaluate runs/patients-1/model.keras new_patients.csv --client hospital"""


def build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        "tff-lite", description="Simulates federated learning with Keras.", **style
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {tff_lite.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def command(name: str, usage: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary.capitalize()}."
        return commands.add_parser(
            name, usage=f"%(prog)s {usage} [options]", help=summary, description=description, **style
        )

    train = command("train", "DATA", "train a model, score it on held-out data and save it")
    _add_data(train)
    _add_training(train)
    _add_privacy(train)
    _add_results(train)
    evaluate = command("evaluate", "MODEL DATA", "score a saved model on each client")
    evaluate.add_argument("model", metavar="MODEL", help="a .keras file")
    evaluate.add_argument("--output", type=Path, metavar="FILE", help="a new CSV file for the table")
    _add_data(evaluate)
    for each in train, evaluate:
        group = each.add_argument_group("machines")
        place = group.add_mutually_exclusive_group()
        place.add_argument("--workers", **_COUNT, help="threads for clients (default: one for each core)")
        place.add_argument("--scheduler", metavar="ADDRESS", help="run clients on this Dask cluster")
        each.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def _number(kind: type, wanted: str, is_allowed: Callable[[float], bool], metavar: str) -> dict[str, Any]:
    def parse(text: str) -> float:
        try:
            if is_allowed(number := kind(text)):
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, but is {text!r}")

    return {"type": parse, "metavar": metavar}


_COUNT = _number(int, "a whole number above 0", lambda n: n > 0, "N")
_WHOLE = _number(int, "a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32, "N")
_POSITIVE = _number(float, "a number above 0", lambda x: 0 < x < math.inf, "X")
_SHARE = _number(float, "at least 0 and below 1", lambda x: 0 <= x < 1, "X")
_COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help=f"{', '.join(DATA_SETS)}; a CSV, Parquet, .npz, .sqlite, .h5 or LEAF .json file; "
        "or a folder with a table, or a folder of images by class, for each client",
    )
    add = parser.add_argument_group("your own data").add_argument
    add("--client", metavar="COLUMN", help="says whose each row is")
    add("--label", metavar="COLUMN", help="what to predict")
    add("--test-fraction", **_SHARE, help="share of each client held out (default: 0.2 in train)")
    add(
        "--test-clients",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="hold out these whole clients instead",
    )
    add("--split-seed", **_WHOLE, default=0, help="decides the split, and a named set's clients (default: 0)")
    add("--image-size", **_COUNT, help="resize a folder's images to N by N")
    add = parser.add_argument_group("tables").add_argument
    add("--group", metavar="COLUMN", help="keep its rows, such as a patient's, on one side of the split")
    add("--exclude", **_COLUMNS, help="leave these out")
    add("--categorical", **_COLUMNS, help="numbers that stand for categories")
    add("--text", **_COLUMNS, help="read these as text")
    add("--drop-missing", **_COLUMNS, help="drop rows that have no value here")
    add(
        "--scaling",
        choices=("global", "per_site"),
        default="global",
        help="whose means and deviations to use",
    )
    add("--max-categories", **_COUNT, default=100, help="refuse a column with more values (default: 100)")
    add("--preprocessing", type=Path, metavar="FILE", help="JSON with public statistics to use instead")
    add("--delimiter", metavar="CHAR", help="default: the header's comma, semicolon, tab or bar")
    add("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark, if the cells leave it open")
    add("--encoding", metavar="NAME", default="utf-8-sig", help="such as cp1252 (default: UTF-8)")
    add("--skip-rows", **_WHOLE, default=0, help="lines above the header")
    add = parser.add_argument_group("named data sets").add_argument
    add("--num-clients", **_COUNT, help="for digits, synthetic, mnist and fashion_mnist")
    add("--alpha", **_POSITIVE, help="how the clients of synthetic, mnist and fashion_mnist differ")
    add("--data-folder", type=Path, metavar="FOLDER", help="a local copy of the files")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training (defaults suit the data)").add_argument
    add("--model", help=f"{', '.join(MODELS)}, or a .keras file to start from")
    add("--task", choices=("classification", "regression"), help="default: regression past 20 numeric labels")
    add("--rounds", **_COUNT, help="the round to end at")
    add("--clients-per-round", **_COUNT, help="how many are drawn")
    add("--local-epochs", **_COUNT, help="a client's passes over its data in a round")
    add("--batch-size", **_COUNT, help="examples in a client's step")
    add("--optimizer", choices=("sgd", "adam"), help="the clients' (default: sgd, or the saved model's)")
    add("--learning-rate", **_POSITIVE, help="the clients'")
    add("--server-optimizer", choices=("sgd", "adam", "yogi", "adagrad"), default="sgd", help="default: sgd")
    add("--server-learning-rate", **_POSITIVE, help="default: 1 for sgd, else 0.01")
    add("--server-momentum", **_SHARE, help="for the server's sgd")
    names = "fed_avg", "fed_prox", "fed_sgd", "fed_nova", "mime_lite", "scaffold", "dp_sgd"
    add(
        "--algorithm",
        choices=names,
        default=names[0],
        metavar="NAME",
        help=f"{', '.join(names)} (default: the first)",
    )
    add("--proximal-strength", **_POSITIVE, help="for fed_prox (default: 0.01)")
    names = "mean", "robust", "compressed", "secure", "median", "trimmed_mean", "krum"
    add(
        "--aggregator",
        choices=names,
        default=names[0],
        metavar="NAME",
        help=f"{', '.join(names)} (default: the first)",
    )
    add("--validation-freq", **_COUNT, help="rounds between validations")
    add(
        "--patience",
        **_COUNT,
        help="stop after N rounds without a better loss on a fifth of the training data, and keep the best",
    )
    add("--dropout-rate", **_SHARE, default=0.0, help="chance that a client never reports")
    add("--quorum", **_COUNT, default=1, help="skip a round in which fewer report")
    add("--seed", **_WHOLE, default=0, help="for first weights, cohorts and shuffles (default: 0)")


def _add_privacy(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "privacy (for each client; with --algorithm dp_sgd, for each record)"
    ).add_argument
    add("--epsilon", **_POSITIVE, help="the budget, which sets the noise")
    add("--delta", **_POSITIVE, help="default: 1e-5, or less for a large population")
    add("--clip", **_POSITIVE, help="bound on an update's or a gradient's norm (default: 1)")
    add("--noise-multiplier", **_POSITIVE, help="use this noise, and stop at the budget")
    add("--allow-duplicates", action="store_true", help="for dp_sgd: equal rows are different people's")
    add("--release-metrics", action="store_true", help="also report metrics that have no noise")


def _add_results(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, metavar="FOLDER", help="a new or empty folder (default: runs/DATA-1, -2, ...)")
    add("--resume", action="store_true", help="continue the run in --output, if there is one")
    add("--checkpoint-every", **_COUNT, help="rounds (default: about every ten seconds)")
    add("--baselines", action="store_true", help="also train on the pooled data, and each client alone")
