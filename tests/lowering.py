"""Lowers programs and generates their code, with no compiler."""

from dataclasses import replace

from tilewright import backends
from tilewright.pipeline.workload import prepare
from tilewright.tuning.lookup import under_schedule


def workload_of(
    program, target=None, dims=None, *, isa=None, threads=None, choices=None, **options
):
    """`choices` hold for every CUDA kernel. The other options are those of `prepare`."""
    backend = backends.find(target, isa=isa, threads=threads)
    backend = replace(backend, choices=choices) if choices else backend
    return prepare(program, backend, dims, **options)


def code_of(workload, schedule="default"):
    return workload.backend.generate(under_schedule(workload, schedule, workload.replay).program)


def generated(program, target=None, dims=None, **options):
    return code_of(workload_of(program, target, dims, **options))
