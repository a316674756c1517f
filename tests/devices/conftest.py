"""Four ranks, started once. A test sends them a function, and smaller groups are made of them."""

import functools
import importlib.util

import pytest


@pytest.fixture(scope="session")
def local_ranks(_temporary_cache):
    """Starts ranks of a test's own."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    from tilewright.cli import local_ranks as local

    local.IMPORTED_ONCE += ["torch.distributed.tensor", "pytest", "unittest.mock"]
    return local.LocalRanks


@pytest.fixture(scope="session")
def _pool(local_ranks):
    import on_ranks

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_DEVICE_TIMEOUT", "240")
        pool = local_ranks(4)
    with pool:
        pool.each(on_ranks.make_groups)
        yield pool


@pytest.fixture
def ranks(_pool):
    """`ranks(n, case, *args)` gives what `case(group, *args)` gives on each of n ranks."""
    import on_ranks

    def run(count, case, *args, native=False, **keywords):
        case = functools.partial(case, **keywords)
        outcomes = _pool.outcomes(on_ranks.in_group, count, native, case, *args)[:count]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    return run
