"""Tuning leaves the caller's memory as one plain launch would, however a kernel reaches it."""

import threading

import pytest
import sample_kernels
import torch
import triton
import triton.language as tl

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*cannot be tuned")


@pytest.fixture(params=["direct", "jit"])
def tuned_launch(request):
    """Launches a kernel once on one block, and returns how many configs were timed for that."""

    def launch(kernel, *args, **options):
        timed = []

        def benchmark(run, quantiles):
            timed.append([run() for _ in range(20)])
            return [1.0] * 3

        tuned = triton.autotune(
            sample_kernels.block_configs(64, 128), [], do_bench=benchmark, **options
        )
        kernel = tuned(kernel)
        if request.param == "direct":
            cl.triton_kernel(kernel)[(1,)](*args)
        else:
            cl.jit(lambda *args: kernel[(1,)](*args) and None)(*args)
        return len(timed)

    return launch


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def words(values):
    return torch.tensor(values, dtype=torch.int64, device="cuda")


@triton.jit
def bump(pointer):
    at = pointer + tl.arange(0, 16)
    tl.store(at, tl.load(at) + 1)


@triton.jit
def bump_at(address):
    bump(address.to(tl.pointer_type(tl.float32)))


@triton.jit
def by_table(table, named, BLOCK: tl.constexpr):
    bump_at(tl.load(table))
    bump_at(tl.load(table + 1))


@triton.jit
def by_table_of_tables(table, BLOCK: tl.constexpr):
    bump_at(tl.load(tl.load(table).to(tl.pointer_type(tl.int64))))


@triton.jit
def by_bytes(table, BLOCK: tl.constexpr):
    bump_at(tl.load(table.to(tl.pointer_type(tl.int64))))


@triton.jit
def by_number(address, BLOCK: tl.constexpr):
    bump_at(address)


@triton.jit
def by_encoded_number(sixteenth, BLOCK: tl.constexpr):
    bump_at(-sixteenth.to(tl.int64) * 16)


@triton.jit
def by_offsets(base, offsets, BLOCK: tl.constexpr):
    for i in range(3):
        bump(base + tl.load(offsets + i))


@triton.jit
def by_distance(base, named, distance, BLOCK: tl.constexpr):
    bump(base + distance)


@triton.jit
def by_byte_distance(base, named, distance, BLOCK: tl.constexpr):
    bump_at(base.to(tl.int64) + distance)


@triton.jit
def append(items, count, BLOCK: tl.constexpr):
    tl.store(items + tl.atomic_add(count, 64) + tl.arange(0, 64), 1.0)


@pytest.mark.parametrize("options", [{}, {"restore_value": ["named"]}], ids=str)
def test_tensors_in_a_table_of_addresses_are_updated_once(tuned_launch, options):
    named, unnamed = zeros(16), zeros(4, 16)
    table = words([named.data_ptr(), unnamed[2].data_ptr()])
    assert tuned_launch(by_table, table, named, **options) == 2
    assert (named.sum().item(), unnamed.sum(1).tolist()) == (16, [0, 0, 16, 0])


def test_addresses_are_found_in_numbers_bytes_and_other_tables(tuned_launch):
    x = zeros(16)
    inner = words([x.data_ptr()])
    assert tuned_launch(by_number, x.data_ptr()) == 2
    assert tuned_launch(by_bytes, inner.view(torch.uint8)) == 2
    assert tuned_launch(by_table_of_tables, words([inner.data_ptr()])) == 2
    assert (x == 3).all()


def test_table_may_point_to_cupy_and_pinned_memory(tuned_launch):
    array, host = pytest.importorskip("cupy").zeros(16, "f4"), torch.zeros(16).pin_memory()
    assert tuned_launch(by_table, words([array.data.ptr, host.data_ptr()]), None) == 2
    torch.cuda.synchronize()
    assert (array.tolist(), host.tolist()) == ([1] * 16, [1] * 16)


def test_kernel_whose_addresses_cannot_be_found_is_not_tuned(tuned_launch):
    x = zeros(16)
    with pytest.warns(UserWarning, match="addresses that cannot be found .* through Triton first"):
        assert tuned_launch(by_encoded_number, -x.data_ptr() // 16) == 0
    assert (x == 1).all()


def test_tensors_at_a_distance_from_a_pointer_are_updated_once(tuned_launch):
    base, other = zeros(16), zeros(2, 16)
    distances = [(x.data_ptr() - base.data_ptr()) // 4 for x in (base, *other)]
    assert tuned_launch(by_offsets, base, words(distances)) == 2
    assert tuned_launch(by_distance, base, other, distances[2], restore_value=["named"]) == 2
    assert (base.sum().item(), other.sum(1).tolist()) == (16, [16, 32])


def test_offsets_may_lead_into_the_middle_of_other_tensors(tuned_launch):
    base, other = zeros(16), zeros(4, 16)
    distances = [(x.data_ptr() - base.data_ptr()) // 4 for x in other[1:]]
    assert tuned_launch(by_offsets, base, words(distances)) == 2
    named = {"restore_value": ["named"]}
    assert tuned_launch(by_byte_distance, base, other, 4 * distances[0], **named) == 2
    assert (base.sum().item(), other.sum(1).tolist()) == (0, [0, 32, 16, 16])


@pytest.mark.parametrize("distance", [200, -200, 2**22], ids=["behind", "before", "far"])
@pytest.mark.memcheck
def test_kernel_may_write_outside_its_view(tuned_launch, distance):
    whole, neighbours = zeros(2**23), [zeros(128) for _ in range(64)]
    del neighbours[::2]  # A copy of only the view would land in one of the holes.
    assert tuned_launch(by_distance, whole[1000:1020], None, distance) == 2
    assert whole.nonzero().flatten().tolist() == [*range(1000 + distance, 1016 + distance)]
    assert whole.max() == 1
    assert not torch.stack(neighbours).any()


@pytest.mark.memcheck
def test_each_trial_starts_from_the_callers_values(tuned_launch):
    items, count = zeros(128), zeros(1, dtype=torch.int32)
    neighbours = [zeros(128) for _ in range(64)]
    del neighbours[::2]
    assert tuned_launch(append, items, count) == 2
    assert (items.sum().item(), count.item()) == (64, 64)
    assert not torch.stack(neighbours).any()


def test_earlier_step_that_writes_by_address_happens_once():
    source = "__global__ void bump(float** table) { table[0][threadIdx.x] += 1; }"
    first = cl.cuda_kernel(source, "bump")
    second = triton.autotune(sample_kernels.block_configs(64, 128), [])(sample_kernels.increment)

    @cl.jit
    def both(table, y):
        first[1, 16](table)
        second[(1,)](y, len(y))

    x, y = zeros(16), zeros(16)
    both(words([x.data_ptr()]), y)
    assert (x.tolist(), y.tolist()) == ([1] * 16, [1] * 16)


def test_interrupted_tuning_in_place_puts_the_memory_back():
    def interrupt(run, quantiles):
        run()
        x.add_(5)  # As if the last launch had not been undone yet.
        raise KeyboardInterrupt

    x = zeros(16)
    kernel = triton.autotune(sample_kernels.block_configs(64, 128), [], do_bench=interrupt)(
        by_number
    )
    with pytest.raises(KeyboardInterrupt):
        cl.triton_kernel(kernel)[(1,)](x.data_ptr())
    assert not x.any()


def test_another_threads_part_of_the_allocation_is_left_alone(tuned_launch):
    ours, theirs = zeros(2, 16)

    def write_meanwhile(named, reset_only=False):
        writes.append(threading.Thread(target=theirs.add_, args=(1,)))
        writes[-1].start(), writes[-1].join()

    writes = []
    assert tuned_launch(by_distance, ours, None, 0, pre_hook=write_meanwhile) == 2
    assert (ours.tolist(), theirs.tolist()) == ([1] * 16, [len(writes)] * 16)


def test_memory_that_is_too_large_to_copy_is_not_tuned(tuned_launch):
    torch.cuda.empty_cache()
    # No copy of it fits, even if all that earlier tests have left is freed meanwhile.
    x = zeros(2**28 + torch.cuda.memory_reserved() // 4)
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        with pytest.warns(UserWarning, match="no room to copy"):
            assert tuned_launch(by_distance, x[:16], None, 0) == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert x.sum() == 16
