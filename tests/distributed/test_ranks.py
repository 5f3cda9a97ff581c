import pytest

from tests.support import finish, run_python, start_python

pytestmark = pytest.mark.slow


def run_ranks(module, folder, ranks):
    processes = [start_python("-m", module, folder, rank, ranks) for rank in range(ranks)]
    try:
        return [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_and_then_three_ranks_agree_with_one_process(tmp_path):
    for ranks in (2, 3):
        assert all(
            "checked" in out for out in run_ranks("tests.distributed.ranks", tmp_path, ranks)
        )


def test_norms_and_noise_under_every_wrapper(tmp_path):
    assert all("checked" in out for out in run_ranks("tests.distributed.wrapped", tmp_path, 4))


def test_one_rank_needs_no_group(tmp_path):
    code = f"""
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel
        from numbakern.optim import FusedSGD
        dist.init_process_group("gloo", "file://{tmp_path}/store", world_size=1, rank=0)
        model = FullyShardedDataParallel(torch.nn.Linear(3, 1), device_id=torch.device("cpu"))
        model(torch.ones(3)).sum().backward()
        (optimizer := FusedSGD(model.parameters(), max_grad_norm=1.0)).step()
        print(optimizer.grad_norm.item())
    """
    assert run_python(code) == "2.0\n"


def test_hogwild_on_shared_parameters():
    code = """
        import torch
        from numbakern.optim import FusedSGD
        torch.set_num_threads(1)
        param = torch.full((1000,), 5.0).share_memory_().requires_grad_()

        def work(half):
            optimizer = FusedSGD([param], lr=0.1)
            for _ in range(200):
                optimizer.zero_grad()
                (param[half::2] - half).square().sum().backward()
                optimizer.step()

        context = torch.multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=(half,)) for half in (0, 1)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        expected = torch.tensor([0.0, 1.0] * 500)
        print([w.exitcode for w in workers], param.allclose(expected, atol=1e-2))
    """
    assert run_python(code) == "[0, 0] True\n"
