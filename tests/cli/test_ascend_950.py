"""Every operator verifies on the simulated Ascend 950, and no command gives a time for it."""

import pytest

from normkit.ops import OPERATORS
from normkit.tools.cli import main

SLOW = pytest.mark.slow


@pytest.mark.parametrize("operator", [operator.name for operator in OPERATORS])
@pytest.mark.parametrize(
    ("soc", "options"),
    [
        ("Ascend950PR_9579", ["--dtype=bf16"]),
        pytest.param("Ascend950PR_9579", ["--dtype=fp16", "--dtype=fp32"], marks=SLOW),
        ("Ascend950PR_9599", ["--dtype=fp32"]),
        pytest.param("Ascend950PR_9599", ["--dtype=fp16", "--dtype=bf16"], marks=SLOW),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value).replace("--dtype=", " ").strip(),
)
@pytest.mark.long
def test_verify(operator, soc, options):
    assert main(["verify", operator, "--backend=sim", f"--soc={soc}", *options]) == 0


@pytest.mark.parametrize("command", [["profile"], ["bench", "--backend=sim", "--allocator=default"]])
def test_no_time_is_given(command, capsys):
    assert main([*command, "softmax_v2", "--shape=8,64", "--soc=Ascend950PR_9579"]) == 2
    assert "has no cycle model" in capsys.readouterr().err
