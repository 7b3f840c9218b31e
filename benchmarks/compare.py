"""How fast is a round beside TensorFlow Federated, pfl, FedJAX and Flower?

    python benchmarks/compare.py --runs 3 --chart
    python benchmarks/compare.py --workloads mlp,cnn --peers tff,pfl
    python benchmarks/compare.py --results saved.md --chart

It needs Linux, `uv`, and Fashion-MNIST (Debian: dataset-fashion-mnist). Each peer gets an environment
of its own under ~/.cache/fl-peers, or $PEER_ENVIRONMENTS.
"""

import collections
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import pooch
from absl import app, flags
from peers import launching, workloads

_WORKLOADS = flags.DEFINE_list("workloads", list(workloads.WORKLOADS), "What to train.")
_PEERS = flags.DEFINE_list("peers", list(launching.REQUIREMENTS), "What to compare with.")
_RUNS = flags.DEFINE_integer("runs", 1, "How often to run each; medians are shown.", lower_bound=1)
_DATA = flags.DEFINE_string("data", str(workloads.FASHION), "A folder with Fashion-MNIST's files.")
_PLAYS = flags.DEFINE_string("plays", None, "A copy of karpathy/char-rnn's Shakespeare, else downloaded.")
_DEVICE = flags.DEFINE_string("device", "", "A TensorFlow device for tff_lite, such as GPU:0.")
_RESULTS = flags.DEFINE_string("results", None, "Run nothing, and read this file of earlier tables.")
_CHART = flags.DEFINE_bool("chart", False, "Draw docs/images/speed.png.")
flags.register_validator(_WORKLOADS, set(workloads.WORKLOADS).issuperset, f"Use {[*workloads.WORKLOADS]}.")
flags.register_validator(_PEERS, set(launching.REQUIREMENTS).issuperset, f"Use {[*launching.REQUIREMENTS]}.")

PLAYS_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
PLAYS_CHECKSUM = "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
CHART = Path(__file__).resolve().parent.parent / "docs" / "images" / "speed.png"
COLUMNS = "round_s", "first_round_s", "total_s", "peak_mib", "loss", "accuracy"
OURS = "tff_lite"
NAMES = {"tff": "TFF", "fedjax": "FedJAX", "flower": "Flower"}
TITLES = {
    "crowd": "linear model, 1,000 clients",
    "mlp": "two hidden layers, 10 clients",
    "cnn": "convolutions, 10 clients",
    "lstm": "Shakespeare, 10 clients",
    "dp": "with privacy, 100 clients",
    "compressed": "quantized, 100 clients",
}

Row = list[str]  # A workload, a framework, and then `COLUMNS` or an error.
Medians = dict[str, dict[str, list[float]]]  # By workload and framework.


def measured() -> Iterator[Row]:
    if set(_WORKLOADS.value) - {"lstm"} and not Path(_DATA.value, "train-images-idx3-ubyte.gz").is_file():
        raise app.UsageError(f"{_DATA.value} has no Fashion-MNIST. Name its folder with --data.")
    settings = {"FASHION_FOLDER": _DATA.value, "DEVICE": _DEVICE.value}
    if "lstm" in _WORKLOADS.value:
        settings["PLAYS_FILE"] = _PLAYS.value or pooch.retrieve(
            PLAYS_URL, PLAYS_CHECKSUM, path=launching.ENVIRONMENTS
        )
    commands = {}
    for peer in _PEERS.value:
        if launching.can_run(peer):
            commands[peer] = launching.peer_command(peer)
        else:
            print(f"Skipping {peer}: it runs only in a network namespace, which needs root and iproute2.\n")
    commands[OURS] = launching.own_command()
    for _ in range(_RUNS.value):
        for workload in _WORKLOADS.value:
            for name, command in commands.items():
                result = launching.measure(command, workload, **settings)
                cells = [result["error"]] if "error" in result else [str(result[c]) for c in COLUMNS]
                print(workload, name, *cells, file=sys.stderr)
                yield [workload, name, *cells]


def saved(path: str) -> Iterator[Row]:
    """A framework that is no peer is taken to be ours, whatever its name."""
    for line in Path(path).read_text().splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if len(cells) > 2 and cells[0] in workloads.WORKLOADS:
            yield [cells[0], cells[1] if cells[1] in launching.REQUIREMENTS else OURS, *cells[2:]]


def print_medians(rows: Iterable[Row]) -> Medians:
    runs, failures = collections.defaultdict(list), {}
    for workload, name, *cells in rows:
        if len(cells) < len(COLUMNS):
            failures[workload, name] = cells[0]
        else:
            runs[workload, name].append([*map(float, cells[: len(COLUMNS)])])
    medians: Medians = collections.defaultdict(dict)
    for (workload, name), figures in runs.items():
        medians[workload][name] = [*map(statistics.median, zip(*figures, strict=True))]
    print("| workload | framework |", " | ".join(COLUMNS), "| speed-up |")
    print("|---|---|" + "--:|" * (len(COLUMNS) + 1))
    for workload, frameworks in medians.items():
        for name, figures in frameworks.items():
            cells = " | ".join(f"{figure:g}" for figure in figures)
            print(f"| {workload} | {name} | {cells} | {speed_up(frameworks) if name == OURS else ''} |")
    print(*(f"\n- No result for {name} on {work}: {why}" for (work, name), why in failures.items()), sep="")
    return medians


def speed_up(frameworks: dict[str, list[float]]) -> str:
    """Of our round, over that of the fastest peer."""
    peers = [figures[0] for name, figures in frameworks.items() if name != OURS]
    return f"{min(peers) / frameworks[OURS][0]:.1f}x" if peers and OURS in frameworks else ""


def draw(medians: Medians) -> None:
    from matplotlib.figure import Figure

    across = min(3, len(medians))
    down = -(-len(medians) // across)
    figure = Figure(figsize=(3.9 * across, 2.3 * down + 0.4), layout="constrained")
    figure.get_layout_engine().set(hspace=0.1, wspace=0.06)
    figure.suptitle("Seconds for a round (shorter is faster)", fontsize=14, fontweight="bold")
    most = max(map(len, medians.values()))
    for position, (workload, frameworks) in enumerate(medians.items(), 1):
        seconds = dict(sorted(((name, row[0]) for name, row in frameworks.items()), key=lambda pair: pair[1]))
        axes = figure.add_subplot(down, across, position, xticks=[], ylim=(most - 0.5, -0.5))
        colors = ["#d9531e" if name == OURS else "#aab2bd" for name in seconds]
        bars = axes.barh([NAMES.get(name, name) for name in seconds], seconds.values(), 0.7, color=colors)
        labels = axes.bar_label(bars, [f"{value:#.3g}".rstrip(".") for value in seconds.values()], padding=4)
        if gain := speed_up(frameworks):
            label = labels[list(seconds).index(OURS)]
            label.set(text=f"{label.get_text()}  ({gain} the best peer)", fontweight="bold")
        axes.set_xlim(0, max(1.2 * max(seconds.values()), 3 * seconds.get(OURS, 0)))
        axes.set_title(f"{workload}: {TITLES[workload]}", loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(CHART, dpi=130)


def main(_: list[str]) -> None:
    medians = print_medians(saved(_RESULTS.value) if _RESULTS.value else measured())
    if not medians:
        sys.exit("There are no results.")
    if _CHART.value:
        draw(medians)


if __name__ == "__main__":
    app.run(main)
