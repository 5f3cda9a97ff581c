from tests.support import finish, run_python, start_python


def test_two_and_then_three_ranks_agree_with_one_process(tmp_path):
    for ranks in (2, 3):
        processes = [
            start_python("-m", "tests.distributed.ranks", tmp_path, rank, ranks)
            for rank in range(ranks)
        ]
        try:
            assert all("checked" in finish(process) for process in processes)
        finally:
            for process in processes:
                process.kill()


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
