"""The simulation itself, on small programs whose races, bytes and times are known beforehand."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from support.simulated_gpu import Machine, estimated_seconds, races, simulate

LINUX = Machine("RTX 4090")
WINDOWS = Machine("RTX 5060 Ti", windows=True)
SAVE = "from support.simulated_gpu.worker.recorder import RECORDER; RECORDER.save()"


@contextmanager
def programs_on(machine):
    """Gives a function that runs a program in a process with that card, and returns the program's record."""
    start = "from support.simulated_gpu import worker; worker.install()"
    spawn = multiprocessing.get_context("spawn")
    with simulate(machine) as simulation, ProcessPoolExecutor(1, spawn, exec, (start, {})) as process:

        def run(program, *arguments):
            call = f"{program.__name__}(*{arguments})"
            try:
                process.submit(exec, f"import torch\n{inspect.getsource(program)}\n{call}", {}).result()
            finally:
                process.submit(exec, f"import torch; torch.cuda.empty_cache(); {SAVE}", {}).result()
                record = simulation.latest()
            return record

        yield run


@pytest.fixture(scope="module")
def linux():
    with programs_on(LINUX) as run:
        yield run


@pytest.fixture(scope="module")
def windows():
    with programs_on(WINDOWS) as run:
        yield run


def read_what_another_stream_uploads(ordered):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.empty(1000, pin_memory=True).to("cuda", non_blocking=True)
    if ordered:
        torch.cuda.current_stream().wait_stream(side)
    x.sum()


def free_what_another_stream_reads(ordered):
    x, side = torch.ones(2**22, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if ordered:
        x.record_stream(side)
    del x
    torch.zeros(2**22, device="cuda")


def refill_a_slot_during_its_upload(ordered):
    slot = torch.empty(1000, pin_memory=True)
    slot.to("cuda", non_blocking=True)
    if ordered:
        torch.cuda.current_stream().record_event().synchronize()
    slot.copy_(torch.ones(1000))


def read_what_another_thread_fetches(ordered):
    from concurrent.futures import ThreadPoolExecutor

    x, side = torch.empty(1000, device="cuda"), torch.cuda.Stream()

    def fetch():
        with torch.cuda.stream(side):
            x.copy_(torch.empty(1000, pin_memory=True), non_blocking=not ordered)

    with ThreadPoolExecutor(1) as loader:
        loader.submit(fetch).result()
    x.sum()


def free_what_another_thread_downloads(ordered):
    import threading

    x, side = torch.ones(2**22, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())

    def download(x):
        with torch.cuda.stream(side):
            torch.empty(2**22, pin_memory=True).copy_(x, non_blocking=not ordered)

    sender = threading.Thread(target=download, args=(x,))
    sender.start()
    sender.join()
    del x
    torch.zeros(2**22, device="cuda")


def write_columns_from_two_streams(ordered):
    x = torch.empty(100, 64, device="cuda")
    x[:, :32].fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:, 32 if ordered else 31 :].zero_()


@pytest.mark.parametrize(
    ("program", "culprits"),
    [
        (read_what_another_stream_uploads, ("copy_ writes", "sum reads")),
        (free_what_another_stream_reads, ("sum reads", "zero_ writes")),
        (refill_a_slot_during_its_upload, ("copy_ reads", "copy_ writes")),
        (read_what_another_thread_fetches, ("copy_ writes", "sum reads")),
        (free_what_another_thread_downloads, ("copy_ reads", "zero_ writes")),
        (write_columns_from_two_streams, ("fill_ writes", "zero_ writes")),
    ],
)
def test_a_planted_race_is_caught_and_its_repair_is_accepted(linux, program, culprits):
    [race] = races(linux(program, False), LINUX)
    assert all(culprit in race for culprit in culprits)
    assert races(linux(program, True), LINUX) == []


def read_the_half_that_was_not_written():
    x = torch.empty(2, 1000, device="cuda")
    x[0].zero_()
    x[1].sum()


def test_reading_memory_that_nothing_wrote_fails(linux):
    with pytest.raises(BaseException, match=r"sum at .* reads memory that nothing has written"):
        linux(read_the_half_that_was_not_written)


def allocate(*gibs):
    for gib in gibs:  # the previous tensor lives until the next one exists
        x = torch.zeros(gib, 2**30, dtype=torch.uint8, device="cuda")
    return x


def test_memory_runs_out_at_the_size_of_the_card(windows):
    assert windows(allocate, 6, 7, 7).peak_bytes // 2**30 == 14
    with pytest.raises(torch.OutOfMemoryError):
        windows(allocate, 8, 8)


def attend_with_grouped_heads(tokens):
    q = torch.zeros(1, 64, tokens, 128, dtype=torch.bfloat16, device="cuda")
    torch.nn.functional.scaled_dot_product_attention(q, q[:, :8], q[:, :8], is_causal=True, enable_gqa=True)


def test_without_flash_attention_grouped_heads_fall_to_the_quadratic_kernel(linux, windows):
    scores = 64 * 3000**2 * 4
    fused, unfused = linux(attend_with_grouped_heads, 3000), windows(attend_with_grouped_heads, 3000)
    assert fused.backends("attention") == {"flash": 1}
    assert not fused.fallbacks and fused.peak_bytes < scores / 10
    assert {backend for backend, _ in unfused.fallbacks} == {"math"} and unfused.peak_bytes > 2 * scores


def multiply_in_int8(backend):
    import comfy_kitchen

    x = torch.zeros(1000, 512, dtype=torch.bfloat16, device="cuda")
    weight, scale = torch.zeros(768, 512, dtype=torch.int8, device="cuda"), torch.ones(768, 1, device="cuda")
    with comfy_kitchen.use_backend(backend):
        comfy_kitchen.int8_linear(x, weight, scale, convrot=True)


def test_kitchens_kernels_are_counted_and_its_eager_backend_is_a_fallback(linux):
    record = linux(multiply_in_int8, "cuda")
    quantiser, matmul = record.work[-2:]
    assert (record.quantised_rows, quantiser.bytes) == (1000, 1000 * (512 * 2 + 512 + 4))
    assert (matmul.backend, matmul.bits, matmul.operations) == ("kitchen cuda", 8, 2 * 1000 * 512 * 768)
    assert not record.fallbacks
    assert {backend for backend, _ in linux(multiply_in_int8, "eager").fallbacks} == {"kitchen eager"}


TRITON_MODULE = """
import triton
import triton.language as tl

@triton.jit
def accumulate(total, x, copy):
    here = total + tl.program_id(0)
    tl.store(here, tl.load(here) + tl.load(x + tl.program_id(0)))
    tl.store(copy + tl.program_id(0), tl.load(here))
"""


def launch_with_triton(path):
    import runpy

    total, x = torch.zeros(1000, device="cuda"), torch.zeros(1000, dtype=torch.int8, device="cuda")
    runpy.run_path(path)["accumulate"][(1000,)](total, x, torch.empty(1000, dtype=torch.float16, device="cuda"))


def test_a_triton_kernel_counts_what_it_loads_and_what_it_stores(linux, tmp_path):
    pytest.importorskip("triton")
    (path := tmp_path / "kernel.py").write_text(TRITON_MODULE)
    kernel = linux(launch_with_triton, str(path)).work[-1]
    assert (kernel.name, kernel.backend) == ("accumulate", "triton")
    assert kernel.bytes == 1000 * (4 + 1) + 1000 * (4 + 2)


def import_triton():
    import triton  # noqa: F401


def test_windows_has_no_triton(windows):
    with pytest.raises(ImportError, match="triton"):
        windows(import_triton)


def upload_and_multiply(overlapped):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(10**9, dtype=torch.uint8, pin_memory=True).to("cuda", non_blocking=overlapped)
    x = torch.zeros(20_000, 20_000, dtype=torch.bfloat16, device="cuda")
    x @ x


def test_the_estimate_overlaps_only_what_the_program_overlaps(linux):
    upload, matmul = 1e9 / 10e9, 2 * 20_000**3 / 155e12
    overlapped, serial = linux(upload_and_multiply, True), linux(upload_and_multiply, False)
    assert (overlapped.synchronisations, serial.synchronisations) == (1, 2)  # one ends every program
    assert estimated_seconds(overlapped, LINUX) == pytest.approx(max(upload, matmul), rel=0.02)
    assert estimated_seconds(serial, LINUX) == pytest.approx(upload + matmul, rel=0.02)
