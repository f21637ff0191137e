from fairlane.engine.machine import free_memory_bytes, usable_cores


def test_a_containers_limits_bound_cores_and_memory(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{8 << 30}\n")
    assert usable_cores(tmp_path) == 1
    assert free_memory_bytes(tmp_path) < 8 << 30


def test_a_container_without_limits_has_the_whole_machine(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")
    assert free_memory_bytes(tmp_path) > 0
