"""What convolutions in f16 compile to for an H200, and their predicted times. No GPU is needed, and
nothing is timed. Images come and go with their channels first, as PyTorch's do."""

from gpu_code import function_of, matrix_loops
from timing import duration, print_header, print_row

import tilewright as tw
from tilewright import Tensor, backends, func, tf
from tilewright.pipeline.workload import prepare
from tilewright.schedule.trace import Trace

TARGET = "nvidia.h200_sxm"
LAYERS = {
    "3 × 3": ((64, 128, 56, 56), (128, 128, 3, 3), {"padding": 1}),
    "3 × 3 by 2": ((64, 256, 28, 28), (256, 256, 3, 3), {"padding": 1, "stride": 2}),
    "7 × 7 by 2": ((64, 3, 224, 224), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    "3 × 3 × 3": ((2, 64, 16, 56, 56), (64, 64, 3, 3, 3), {"padding": 1}),
    "3 × 3, 32 groups": ((64, 256, 28, 28), (256, 8, 3, 3), {"padding": 1, "groups": 32}),
    "3 × 3, depthwise": ((64, 144, 56, 56), (144, 1, 3, 3), {"padding": 1, "groups": 144}),
}


def programs(name, image, weight, options):
    """The layer, and for the first of them its two gradients."""

    @func
    def layer(x: Tensor[image, "f16"], w: Tensor[weight, "f16"]):
        return tf.relu(tf.conv(x, w, **options))

    @func
    def loss(x: Tensor[image, "f16"], w: Tensor[weight, "f16"], dy: Tensor[image, "f16"]):
        return tf.sum(tf.conv(x, w, **options) * dy)

    yield name, layer
    if name == next(iter(LAYERS)):
        yield from ((f"{name}, gradient of `{x}`", tw.grad(loss, wrt=x)) for x in "xw")


def main():
    backend = backends.find(TARGET)
    print_header(
        ["Layer", "Image", "Launches", "Workspace", "Loads", "Main loop", "Spills", "Predicted"]
    )
    for layer, sizes in LAYERS.items():
        for name, program in programs(layer, *sizes):
            report = tw.analyze(program, target=TARGET, stage="scheduled").to_dict()
            code = prepare(program, backend).code(Trace())
            assert "serialized" not in backend.build(code).log, name
            sass = backend.listing(code, "sass")
            found = (x for k in code.kernels for x in matrix_loops(function_of(sass, k.symbol)))
            loops = [f"{len(x)} for {''.join(x).count('GMMA')}" for x in found]
            row = [name, " × ".join(map(str, sizes[0])), len(code.launches)]
            row.append(f"{report['memory']['workspace_bytes'] / 1e6:.0f} MB")
            row += ["TMA" if "UTMALDG" in sass else "`cp.async`" if loops else "", ", ".join(loops)]
            row.append(sum(x["spill_store_bytes"] for x in backend.report(code)["kernels"]))
            print_row([*row, duration(report["totals"]["predicted_ns"] / 1e9)])


if __name__ == "__main__":
    main()
