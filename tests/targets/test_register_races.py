import pytest

from register_races import races

FIRST = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
SECOND = "HGMMA.64x16x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x"


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        ([FIRST, "MOV R11, R2", "MOV R12, R8", "STS [R8], R9"], [1]),
        ([FIRST, "LDS.128 R4, [R2]", "LDS.128 R28, [R2]", "STS [R2], R31", "MOV R32, R2"], [2, 3]),
        ([FIRST, SECOND, WAIT + "1", "MOV R8, R2", "MOV R12, R2", WAIT + "0", "MOV R12, R2"], [4]),
        (["MOV R8, R2", FIRST, WAIT + "1", "@P0 BRA 0x0", WAIT + "0", "EXIT"], [0]),
        ([FIRST, "BRA 0x30", "MOV R8, R2", WAIT + "0", "MOV R8, R2"], []),
    ],
    ids=["operand", "sum", "older-group", "next-pass", "skipped"],
)
def test_the_search_finds_the_racing_lines(lines, racing):
    found = races({16 * i: line for i, line in enumerate(lines)})
    assert found == [f"{16 * i:x}: {lines[i]}" for i in racing]
