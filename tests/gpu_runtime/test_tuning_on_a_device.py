"""What a tuner's worker does on a GPU, here in this process and under the mock driver."""

import pickle

import numpy as np
from programs import normal

from tilewright import Tensor, frontend, func, tf
from tilewright.backends.cuda import backend
from tilewright.backends.cuda.trial import GpuCode, _room
from tilewright.target import load_target
from tilewright.tuning.harness import Data, Rig
from tilewright.tuning.worker import _Packer


@func
def rows(table: Tensor[(9, 40), "f32"], at: Tensor[(5,), "i32"]):
    return tf.index_select(table, at, dim=0) + 1.0


def test_a_candidate_is_checked_and_timed_and_inherits_no_result(mock, request):
    request.addfinalizer(_room.cache_clear)
    plan = backend.build(frontend.trace(rows), load_target("nvidia.a100_sxm"))
    right = pickle.loads(_Packer.pack(GpuCode(plan, is_simulated=False)))
    idle = right._replace(plan=right.plan._replace(body=[]))
    table, at = normal(9, 40), np.array([8, 0, 3, 3, 1], np.int32)
    rig = Rig()
    rig.set_up(Data(["table", "at"], [table, at], [table[at] + 1], frozenset(), frozenset()))
    assert rig.check("right", right, [(1e-6, 1e-6)]) is None
    (seconds,) = rig.race(["right"], 0, 1)
    assert seconds > 0
    (result,) = rig.check("idle", idle, [(1e-6, 1e-6)])
    assert np.isnan(result).all()
