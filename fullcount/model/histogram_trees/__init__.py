"""Our own gradient-boosted trees: XGBoost's `hist` method, by passes over pages of binned rows."""
