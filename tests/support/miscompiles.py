"""Finds the code that Triton or `ptxas` is known to get wrong for Hopper, without a GPU.

docs/targets.md lists these faults. Most give right numbers on most runs or for most shapes.
"""

import re

from binaries import cuobjdump
from register_races import assert_no_race, instructions_of, successors

_INTEGER_ARITHMETIC = r"(?:add|sub|mul|mad|and|or|xor|shl|shr|bfe)\S*\.[sub]32|cvt\S*\.tf32\.f32"


def assert_no_known_fault(launch):
    if launch.plan.stamp.platform == "cuda" and "neg.s32" in launch.stages["ptx"]:
        assert lost_negations(cuobjdump(launch.plan.image, "-sass")) == []
    if launch.plan.stamp.platform == "cuda" and "wgmma" in launch.stages["ptx"]:
        assert_no_race(launch.plan.image)
        assert unset_descriptor_parts(instructions_of(launch.plan.image)) == []
        assert integer_reads_of_accumulators(launch.stages["ptx"]) == []
        assert stages_refilled_too_early(launch.stages["ttgir"]) == []


def lost_negations(sass):
    """The largest of three, two of which are one register: it was `abs`."""
    return re.findall(r"VIMNMX3 R\d+, (R\d+)(?:\.reuse)?, \1\b", sass)


def unset_descriptor_parts(program):
    """Sums that read a uniform register which no path has written. Descriptors are such sums."""
    written_before, todo = {0: frozenset()}, [0]
    while todo:
        address = todo.pop()
        written = written_before[address] | _uniform_registers(program[address])[0]
        for target in successors(address, program):
            before = written_before.get(target)
            if target in program and (before is None or not written <= before):
                written_before[target] = written | (before or frozenset())
                todo.append(target)
    return [
        f"{address:x}: {program[address]}"
        for address, written in sorted(written_before.items())
        if "UIADD3" in program[address] and not _uniform_registers(program[address])[1] <= written
    ]


def _uniform_registers(instruction):
    """Those that it writes, and those that it reads."""
    opcode, operands = re.match(r"(?:@\S+ +)?(\S+) *(.*)", instruction).groups()
    numbers = list(map(int, re.findall(r"\bUR(\d+)", operands)))
    if not re.match(r"(U?P[T\d], )?UR\d", operands):
        return frozenset(), frozenset(numbers)
    width = 2 if re.search(r"\.64|WIDE", opcode) else 1
    return frozenset(range(numbers[0], numbers[0] + width)), frozenset(numbers[1:])


def integer_reads_of_accumulators(ptx):
    sums = re.findall(r"wgmma\.mma_async\S+ \{(.*?)\}", ptx)
    accumulators = set(re.findall(r"%r\d+", " ".join(sums)))
    copies = re.findall(r"mov\.b32\s+(%r\d+), (%r\d+);", ptx)
    while copied := {to for to, source in copies if source in accumulators} - accumulators:
        accumulators |= copied
    reads = re.findall(rf"\b((?:{_INTEGER_ARITHMETIC})\s+%r\d+, (.*?));", ptx)
    return [line for line, read in reads if accumulators & set(re.findall(r"%r\d+", read))]


def stages_refilled_too_early(ttgir):
    """Pipelined tiles that go both to registers and to a product that outlasts its step."""
    return [tile for loop in ttgir.split("scf.for") for tile in _refilled_too_early(loop)]


def _refilled_too_early(ttgir):
    views = dict(re.findall(r"(%\S+) = ttg\.memdesc_(?:trans|subslice) (%[\w#]+)", ttgir))

    def tiles(names):
        return {tile for x in names for tile in (tiles([views[x]]) if x in views else [x])}

    waits = re.findall(r"warp_group_dot_wait (.*?) \{pendings = [1-9]", ttgir)
    multiplied = tiles(name for operands in waits for name in operands.split(", "))
    prefetched = set(re.findall(r"(%\S+) = ttg\.memdesc_index", ttgir))
    loaded = tiles(re.findall(r"ttg\.local_load (%[\w#]+) token", ttgir))
    return sorted(multiplied & loaded & prefetched)
