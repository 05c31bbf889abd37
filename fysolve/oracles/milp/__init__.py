"""The solver behind `LinearProgram`: HiGHS on a scaled relaxation, with verified solutions."""
