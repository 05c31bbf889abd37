import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "shortest_paths.py"


def test_learned_costs_recover_paths(capsys):
    assert runpy.run_path(str(EXAMPLE))["main"](count=60, grid_size=8) > 0.8
    assert "#" in capsys.readouterr().out.rpartition(":")[2]
