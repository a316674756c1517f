"""A language model keeps its weights and its cache on the GPU."""

import tiny_checkpoints

from tilewright import models


def test_tokens_replay_a_graph_and_copy_nothing_large(mock, tmp_path, monkeypatch):
    from tilewright.backends.cuda.runtime.stream import Stream

    theirs, sizes, write = tiny_checkpoints.write(tmp_path, "mistral"), [], Stream.write
    stream = models.load(tmp_path, target="cuda").stream([[5]], 9)
    reply = [next(stream)[1]]
    monkeypatch.setattr(Stream, "write", lambda *x: (sizes.append(x[2].nbytes), write(*x))[1])
    reply += [token for _, token in stream]
    tiny_checkpoints.assert_greedy(theirs, [[5]], [reply], 9)
    assert max(sizes) == 8
    assert mock.calls["cuGraphLaunch"] >= 4
