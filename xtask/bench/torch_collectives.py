"""`dist.all_reduce` on our back end, and our schedule over Gloo, beside Gloo's own all-reduce on 2 ranks."""

import statistics

import torch.distributed as dist
from _gloo import median_seconds
from _ranks import on_ranks

import shardwright.torch as sw

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "8 MiB": 8 << 20, "64 MiB": 64 << 20}
ROUNDS = 5
CONTENDERS = {
    "Gloo": ("gloo", dist.all_reduce),
    "back end": ("shardwright", dist.all_reduce),
    "schedule": ("gloo", sw.all_reduce),
}


def measure(name: str) -> list[float]:
    backend, all_reduce = CONTENDERS[name]
    return list(on_ranks(2, lambda _: [median_seconds(size, all_reduce) for size in SIZES.values()], backend))


def main() -> None:
    rounds = [{name: measure(name) for name in CONTENDERS} for _ in range(ROUNDS)]
    print("| f32, 2 ranks | Gloo | Our back end | Times as fast | `sw.all_reduce` over Gloo | Of Gloo's time |")
    print("|---|---|---|---|---|---|")
    for index, label in enumerate(SIZES):
        gloo, ours, schedule = (statistics.median(one[name][index] for one in rounds) * 1e6 for name in CONTENDERS)
        cells = [
            f"{gloo:,.0f} µs",
            f"{ours:,.0f} µs",
            f"{gloo / ours:.1f}",
            f"{schedule:,.0f} µs",
            f"{schedule / gloo:.2f}",
        ]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
