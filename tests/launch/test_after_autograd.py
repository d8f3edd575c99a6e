import pytest
import torch

from workbench import launch


def gradient(worker):
    weight = torch.ones(256, 256, requires_grad=True)
    ((weight @ weight).mean() * (worker.rank + 1)).backward()
    torch.distributed.all_reduce(weight.grad)
    return weight.grad.sum().item()


@pytest.mark.slow
def test_workers_launch_twice_in_a_row_from_a_process_that_has_run_a_backward_pass():
    weight = torch.ones(256, 256, requires_grad=True)
    (weight @ weight).sum().backward()
    for _ in range(2):
        assert launch.run(gradient, ranks=2, distributed=True) == [3 * 512] * 2
    assert not torch.distributed.is_initialized()
