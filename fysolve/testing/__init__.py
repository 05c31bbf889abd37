"""Checks for a user-defined oracle, regularizer or closed form."""

from fysolve.testing.comparison import Comparison, compare
from fysolve.testing.oracles import check_oracle
from fysolve.testing.regularizers import check_regularizer

__all__ = ["Comparison", "check_oracle", "check_regularizer", "compare"]
