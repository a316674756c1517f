"""How compile time grows with the number of arguments, results or steps of a program.

    python benchmarks/wide_programs.py [--target nvidia.a100_sxm] [--counts 750,3000]

Times are CPU seconds, with an empty cache. NVRTC runs in this process, so it counts as ours.
"""

import argparse
import os
import tempfile
from pathlib import Path

import tilewright as tw

TILE = 'Tensor[(4, 64), "f32"]'


def programs(count: int) -> dict[str, tuple[str, str]]:
    """The parameters and the body of each."""

    def listed(template: str, between: str = ", ") -> str:
        return between.join(template.format(at + 1) for at in range(count))

    one, many, names = f"x: {TILE}", listed(f"x{{}}: {TILE}"), listed("x{}")
    return {
        "concat": (many, f"return tf.concat([{names}], axis=0)"),
        "stack": (many, f"return tf.stack([{names}], axis=1)"),
        "concat of all sizes": (
            listed('x{0}: Tensor[({0},), "f32"]'),
            f"return tf.concat([{names}], axis=0)",
        ),
        "results": (one, f"return {listed('x + {}.5')}"),
        "sums": (one, f"return {listed('tf.sum(x * {}.5, 1)')}"),
        "gathers": (
            f"{one}, " + listed('i{}: Tensor[(4,), "i32"]'),
            f"return {listed('x[i{}]')}",
        ),
        "chain": (one, f"{listed('x = x * 0.5 + {}.5', '; ')}; return x"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--counts", default="750,3000")
    options = parser.parse_args()
    print("| Program | Count | Ours, s | C compiler, s | Source, kB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        for count in [1, *map(int, options.counts.split(","))]:  # the first builds the runtime
            for at, (name, (params, body)) in enumerate(programs(count).items()):
                path = Path(folder, f"wide{count}_{at}.py")
                path.write_text(f"from tilewright import *\n@func\ndef f({params}):\n    {body}\n")
                before = os.times()
                source = tw.compile(tw.load(path), target=options.target).source
                spent = [after - start for after, start in zip(os.times(), before, strict=True)]
                if count > 1:
                    times = f"{sum(spent[:2]):.1f} | {sum(spent[2:4]):.1f}"
                    print(f"| {name} | {count:,} | {times} | {len(source) // 1000:,} |", flush=True)


if __name__ == "__main__":
    main()
