"""`dist.all_reduce` on our back end, and our schedule over Gloo, beside Gloo's own all-reduce on 2 ranks."""

from functools import partial

import torch.distributed as dist
from _gloo import median_seconds
from _ranks import on_ranks
from _timing import Race, print_table, processor

import shardwright.torch as sw

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "8 MiB": 8 << 20, "64 MiB": 64 << 20}
CONTENDERS = {
    "Gloo": ("gloo", dist.all_reduce),
    "back end": ("shardwright", dist.all_reduce),
    "schedule": ("gloo", sw.all_reduce),
}


def measure(name: str, size: int) -> float:
    backend, all_reduce = CONTENDERS[name]
    return float(on_ranks(2, lambda _: median_seconds(size, all_reduce), backend))


def main() -> None:
    print(processor(), end="\n\n")
    rows = []
    for label, size in SIZES.items():
        race = Race({name: partial(measure, name, size) for name in CONTENDERS})
        back_end = [race.time("back end"), f"{race.times_as_fast('back end', ['Gloo']):.1f}"]
        schedule = [race.time("schedule"), f"{1 / race.times_as_fast('schedule', ['Gloo']):.2f}"]
        rows.append([label, race.time("Gloo"), *back_end, *schedule])
    header = ["f32, 2 ranks", "Gloo", "Our back end", "Times as fast", "`sw.all_reduce` over Gloo", "Of Gloo's time"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
