"""The hot kernels' loops stay as short, and their loads as wide, as they were tuned to be."""

import pytest

from benchmarks import machine_code

pytest.importorskip("cupy.cuda")

COMPILER = "13.0.88"  # Another may write other code, and is only asked to have the hot loops.
MOST_INSTRUCTIONS = {
    "screen, tanh, bfloat16": 7.5,
    "screen, tanh, float32": 7.5,
    "screen, ReLU with dropout, bfloat16": 10.5,
    "screen, ReLU with dropout, float16": 9,
    "screen, TDT, ReLU with dropout, bfloat16": 16,
    "join, ReLU with dropout, bfloat16": 11.5,
    "unjoin, ReLU with dropout, bfloat16": 12.5,
    "unjoin, tanh, bfloat16": 16,
    "score, bfloat16": 8.5,
    "gradient, bfloat16": 27,
}


@pytest.mark.parametrize("hot", machine_code.HOT, ids=lambda hot: hot.title)
@pytest.mark.parametrize("architecture", machine_code.ARCHITECTURES)
def test_no_spill_no_narrower_load_and_no_longer_loop(hot, architecture):
    counted = machine_code.count(hot, architecture)
    assert counted.instructions > 1
    if machine_code.compiler() == COMPILER:
        assert (counted.spilled_bytes, counted.widest_load) == (0, 16)
        assert counted.instructions <= MOST_INSTRUCTIONS[hot.title]


def test_a_loop_is_a_backward_branch_with_none_inside_it():
    code = """
.L_x_0:
        /*0000*/                   MOV R1, R2 ;
.L_x_1:
        /*0010*/                   LDG.E.U16 R0, [R4] ;
        /*0020*/               @P1 BRA `(.L_x_2) ;
        /*0030*/                   LDS.128 R8, [R5] ;
.L_x_2:
        /*0040*/              @!P0 BRA `(.L_x_1) ;
        /*0050*/               @P2 BRA `(.L_x_0) ;
"""
    (loop,) = machine_code.innermost_loops(code)
    assert (loop.instructions, loop.loads()) == (["LDG.E.U16", "BRA", "LDS.128", "BRA"], [2, 16])
