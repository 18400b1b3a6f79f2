"""Two jax.distributed processes on loopback take a sharded training step."""

import json
import socket

import pytest

from programs import outputs_of, start_python


def run_in_two_processes(script, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    prelude = f"""
        import jax, json
        jax.config.update("jax_num_cpu_devices", 2)
        address, process = {address!r}, int(sys.argv[1])
        jax.distributed.initialize(address, 2, process, [0], coordinator_bind_address=address)
    """
    processes = [start_python(prelude + script, i, *arguments, **variables) for i in range(2)]
    return [json.loads(output.splitlines()[-1]) for output in outputs_of(*processes)]


def test_a_training_step_equals_the_one_device_step():
    script = """
        import process_steps
        print(json.dumps(process_steps.train_on_cpus()))"""
    first, second = run_in_two_processes(script, JAX_PLATFORMS="cpu")
    assert first == second  # Each checked its own shards, and both report the losses.
    assert all(after < before for before, after in first)


@pytest.mark.gpu
@pytest.mark.longest
def test_two_processes_that_share_a_gpu_run_their_shards(tmp_path):
    script = """
        import process_steps
        print(json.dumps(process_steps.run_shards_on_gpus(sys.argv[2])))"""
    cold, warm = (run_in_two_processes(script, tmp_path, JAX_PLATFORMS="cuda") for _ in range(2))
    assert not any(cold[0])
    assert all(warm[0])  # JAX writes the cache from the first process only.


@pytest.mark.gpu
@pytest.mark.longest
def test_a_sharded_export_runs_on_two_processes_without_triton(stored_folder):
    script = """
        import process_steps
        process_steps.run_stored(sys.argv[2], "2x1")
        print(json.dumps("triton" in sys.modules))"""
    assert run_in_two_processes(script, stored_folder, JAX_PLATFORMS="cuda") == [False, False]
