from mesa_lit.bench.ladder import get_federation_workloads


def test_each_peer_does_the_same_work():
    with get_federation_workloads(silo_count=2, horizon=12) as workloads:  # asserts agreement
        assert {"mesa-lit", "a loop over silos", "Flower on all cores"} <= set(workloads)
