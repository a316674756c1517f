"""FSDP2 frees and refills its parameters around each pass, and trains through `torch.compile`."""


def train(group):
    import copy

    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    from tilewright.torch import Report

    class Block(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    torch.manual_seed(0)
    whole, batches = torch.nn.Sequential(Block(8, 8), Block(8, 8)), torch.randn(2, 2, 5, 8)
    sharded, mesh, report = copy.deepcopy(whole), DeviceMesh.from_group(group, "cpu"), Report()
    for block in sharded:
        block.compile(backend="tilewright", options={"report": report, "strict": True})
        fully_shard(block, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    for model, inputs in ((whole, batches), (sharded, batches[:, group.rank()])):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for x in inputs:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)
    torch._dynamo.reset()
    return report.segments


def test_two_steps_on_two_ranks_give_the_weights_of_one_process(ranks):
    assert min(ranks(2, train, native=True)) >= 2
