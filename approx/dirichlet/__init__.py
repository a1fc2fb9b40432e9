"""Formulas of a Dirichlet, with their gradients, expansions and coefficients."""
