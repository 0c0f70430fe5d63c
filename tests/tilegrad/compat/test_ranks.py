import tilegrad


def test_megengines_distributed_names():
    import megengine.distributed as dist
    from megengine.distributed.helper import AllreduceCallback, get_device_count_by_fork
    from megengine.distributed.launcher import launcher
    from megengine.functional.distributed import remote_send

    assert dist.launcher is launcher is tilegrad.distributed.launcher
    assert dist.functional.remote_send is remote_send
    assert get_device_count_by_fork("cpu") == 1
    assert AllreduceCallback("mean")(None, tilegrad.Tensor(2.0)).item() == 2
    with dist.Server() as server:
        assert server.py_server_port == server.port > 0
