"""Does the speed hold for other kinds of work, by every way in, and at ten times the size?

Times are seconds for a round. In brackets is how many times as fast that is as the better of TFF and pfl.
"""

import math
from typing import Any

from absl import app, flags
from peers import launching

NAMES = "resnet", "transformer", "gru", "embedding", "frozen", "skewed", "myriad", "large"
_WORKLOADS = flags.DEFINE_list("workloads", list(NAMES), "Which of peers/wide_workloads.py to run.")
_OWN_WORK = flags.DEFINE_bool("own_work", True, "Also time plain TensorFlow with and without tff_lite.")
_PATIENCE = flags.DEFINE_integer("patience", 120, "Seconds after which a runner is given up on.")
flags.register_validator(_WORKLOADS, set(NAMES).issuperset, f"Use {list(NAMES)}.")

HEADINGS = (
    "Workload", "TFF", "pfl", "`next`", "`fit`", "Command", "TFF evaluates", "pfl evaluates", "We evaluate",
    "Keras `fit`", "One client", "Peer's MiB", "Our MiB", "Time at 10x", "MiB at 10x",
)  # fmt: skip


class Figures(dict[str, Any]):
    def __missing__(self, name: str) -> float:
        return math.nan


def beside(ours: float, *others: float) -> list[str]:
    best = min((other for other in others if not math.isnan(other)), default=math.nan)
    return [*(f"{other:.3g}" for other in others), f"{ours:.3g} ({best / ours:.1f}x)"]


def row(workload: str) -> list[str]:
    def run(command: list[str], **settings: str) -> Figures:
        return Figures(launching.measure(["timeout", str(_PATIENCE.value), *command], workload, **settings))

    # TFF takes minutes for a few rounds of 10,000 clients.
    tff = Figures() if workload == "myriad" else run(launching.peer_command("tff"))
    pfl = run(launching.peer_command("pfl"))
    ours, tenfold = run(launching.own_command()), run(launching.own_command(), SCALE="10")
    fronts = run(launching.own_command("front_ends"))
    rounds = tff["round_s"], pfl["round_s"]
    return [
        workload,
        *beside(ours["round_s"], *rounds),
        *(beside(fronts[name], *rounds)[-1] for name in ("fit_s", "command_s")),
        *beside(ours["evaluation_s"], tff["evaluation_s"], pfl["evaluation_s"]),
        *beside(fronts["alone_s"], fronts["keras_s"]),
        str(min((peer["peak_mib"] for peer in (tff, pfl) if "peak_mib" in peer), default=math.nan)),
        str(ours["peak_mib"]),
        f"{tenfold['round_s'] / ours['round_s']:.1f}x",
        str(tenfold["peak_mib"]),
        *(result["error"] for result in (tff, pfl, ours, tenfold, fronts) if "error" in result),
    ]


def main(_: list[str]) -> None:
    print("|", " | ".join(HEADINGS), "|\n|---|" + "--:|" * len(HEADINGS[1:]))
    for workload in _WORKLOADS.value:
        print("|", " | ".join("-" if cell == "nan" else cell for cell in row(workload)), "|", flush=True)
    if _OWN_WORK.value:
        turns = [
            launching.measure(launching.own_command("own_work"), when) for when in ["before", "after"] * 3
        ]
        if errors := [turn["error"] for turn in turns if "error" in turn]:
            raise RuntimeError(errors[0])
        print("\n| Plain TensorFlow | Alone | After `import tff_lite` |\n|---|--:|--:|")
        for job in [name for name in turns[0] if name not in ("framework", "workload", "peak_mib")]:
            before, after = (min(turn[job] for turn in turns[first::2]) for first in (0, 1))
            print(f"| {job} |", " | ".join(beside(after, before)), "|")


if __name__ == "__main__":
    app.run(main)
