def test_a_torchrun_restart_keeps_the_run_id_and_leaves_no_duplicate_series(node):
    source = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        rank = int(os.environ["RANK"])
        store = f"file://{sys.argv[1]}/store-{attempt}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        run = otel_train.instrument(model)
        train(3 if attempt else 5)
        print(run.snapshot().labels["run_id"] + "\\n", end="", flush=True)
        torch.distributed.barrier()
        if not attempt:
            1 / 0 if rank else time.sleep(60)
        del model
        torch.distributed.destroy_process_group()
    """
    job = node.torchrun(2, "--max-restarts=1", node.write(source), node.directory).finish()
    assert (len(job.out.split()), len(set(job.out.split()))) == (4, 1)
    scrape = node.scrape()
    assert scrape.by_rank("train_run_restarts") == {0: 1, 1: 1}
    assert scrape.by_rank("train_steps_total") == {0: 3, 1: 3}
    assert scrape.states() == {0: "finished", 1: "finished"}
