import subprocess
import sys

import fysolve as fy
from fysolve.__main__ import main


def test_output_fits_30_lines_of_80_columns():
    result = subprocess.run([sys.executable, "-m", "fysolve"], capture_output=True, text=True)
    lines = result.stdout.splitlines()
    assert result.returncode == 0 and lines[-1] == "All agree."
    assert len(lines) <= 30 and max(map(len, lines)) <= 80


def test_solver_mismatch_gives_exit_status_1(monkeypatch, capsys):
    monkeypatch.setattr(fy, "sparsemax", fy.softmax)
    assert main() == 1
    assert "disagree on: sparsemax" in capsys.readouterr().out
