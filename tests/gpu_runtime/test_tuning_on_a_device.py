"""What a tuner's worker does on a GPU, here in this process and under the mock driver."""

import pickle
from dataclasses import replace

import numpy as np
from lowering import code_of, workload_of
from programs import normal

from tilewright import Tensor, func, tf
from tilewright.backends.cuda.trial import _room
from tilewright.tuning.harness import Data, Harness


@func
def rows(table: Tensor[(9, 40), "f32"], at: Tensor[(5,), "i32"]):
    return tf.index_select(table, at, dim=0) + 1.0


def test_a_candidate_is_checked_and_timed_and_inherits_no_result(mock, request):
    request.addfinalizer(_room.cache_clear)
    workload = workload_of(rows, "cuda")
    right = pickle.loads(pickle.dumps(code_of(workload)))
    idle = replace(right, program=right.program._replace(body=[]))
    table, at = normal(9, 40), np.array([8, 0, 3, 3, 1], np.int32)
    harness = Harness()
    harness.set_up(Data(["table", "at"], [table, at], [table[at] + 1], workload.options))
    assert harness.check("right", right, [(1e-6, 1e-6)]) is None
    (seconds,) = harness.race(["right"], 0, 1)
    assert seconds > 0
    (result,) = harness.check("idle", idle, [(1e-6, 1e-6)])
    assert np.isnan(result).all()
