"""The papers' claims, each with the check that judges it. `analysis.claims.ledger` runs them."""
