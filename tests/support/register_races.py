"""Finds Hopper machine code that touches the registers of a matrix product while it still runs.

`ptxas` before 13.3 can emit such code from correct PTX, and it may give right numbers most times.
"""

import re

from binaries import cuobjdump

_INSTRUCTION = re.compile(r"(@\S+ +)?(\S+) *(.*)")
_WRITES_NO_REGISTER = re.compile(r"ST|RED|LDGSTS|BAR|BR|WARPSYNC|NANOSLEEP|RET|CALL|R2|U|.*SETP")


def instructions_of(image):
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", cuobjdump(image, "-sass"))
    return {int(address, 16): text for address, text in listing}


def assert_no_race(image):
    program = instructions_of(image)
    assert races(program) == []
    # The control: the search must reach the products, and see what follows them.
    assert races({x: "NOP" if "DEPBAR" in text else text for x, text in program.items()}, limit=1)


def assert_products_overlap(image):
    """If `ptxas` cannot rule a race out, it waits for each product alone, and only warns."""
    products = [text for text in instructions_of(image).values() if "HGMMA" in text]
    assert 2 * sum("gsb0" in text for text in products) <= len(products)


def races(program, limit=10):
    """Follows every path. A state has the committed groups of products, and then the open one."""
    found, seen, todo = set(), set(), [(0, (frozenset(),))]
    while todo and len(found) < limit:
        address, groups = state = todo.pop()
        if state in seen or address not in program:
            continue
        seen.add(state)
        _, opcode, operands = _INSTRUCTION.match(program[address]).groups()
        if opcode.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | _held_by(opcode, operands))
            groups = (*groups[-8:], frozenset()) if "gsb0" in operands else groups
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif not _touched_by(opcode, operands).isdisjoint(frozenset().union(*groups)):
            found.add(f"{address:x}: {program[address]}")
        for target in successors(address, program):
            todo.append((target, groups))
    return sorted(found)


def _held_by(opcode, operands):
    """No other instruction may write an operand's registers, or read or write the sum's."""
    total, left = operands.split(", ")[:2]
    sums = _registers(total, int(opcode.split("x")[1]) // 2)
    return {("write", x) for x in sums + _registers(left, 4)} | {("read", x) for x in sums}


def _touched_by(opcode, operands):
    first = re.sub(r"^(?:U?P[T\d], )+", "", operands).partition(",")[0]
    width = 2 if re.search(r"\.64|WIDE|CS2R$|LDSM.*\.2$", opcode) else 1
    width = 4 if re.search(r"\.128|LDSM.*\.4$|^HMMA", opcode) else width
    written = [] if _WRITES_NO_REGISTER.match(opcode) else _registers(first, width)
    read = re.findall(r"\bR(\d+)", operands)
    return {("write", x) for x in written} | {("read", int(x)) for x in read}


def _registers(operand, count):
    match = re.match(r"R(\d+)", operand)
    return [int(match[1]) + i for i in range(count)] if match else []


def successors(address, program):
    guard, opcode, operands = _INSTRUCTION.match(program[address]).groups()
    if opcode.startswith("BRX"):  # Specialised warps take their own code through a table.
        ends = (x for x, text in program.items() if re.match("BR|EXIT", text))
        return [x + 16 for x in ends]
    is_jump = opcode.startswith(("BRA", "CALL.REL"))  # Other calls leave the kernel, and return.
    targets = [int(operands.split()[-1], 16)] if is_jump else []
    is_final = opcode in ("BRA", "EXIT") and not guard and "," not in operands
    return targets if is_final or opcode.startswith("RET") else [*targets, address + 16]
