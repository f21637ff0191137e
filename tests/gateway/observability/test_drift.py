from fairlane.gateway.observability.drift import ReplicaSettings, differences


def test_roles_may_be_sized_differently_and_must_agree_on_the_rest():
    replicas = {
        "p": ReplicaSettings("prefill", {"max_num_seqs": 4, "block_size": 16, "big.max_num_seqs": 2}),
        "d1": ReplicaSettings("decode", {"max_num_seqs": 64, "block_size": 16}),
        "d2": ReplicaSettings("decode", {"max_num_seqs": 64, "block_size": 16}),
    }
    assert differences(replicas) == {}
    replicas["d2"] = ReplicaSettings("decode", {"max_num_seqs": 32, "block_size": 16, "prices": {"default": 1}})
    replicas["p"].values["block_size"] = 32
    assert differences(replicas) == {
        "block_size": {"p": 32, "d1": 16, "d2": 16},
        "max_num_seqs": {"d1": 64, "d2": 32},
        "prices": {"p": None, "d1": None, "d2": {"default": 1}},
    }
