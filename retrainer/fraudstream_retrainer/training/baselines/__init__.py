"""The published methods: fitted by scikit-learn, imbalanced-learn and XGBoost, and handed over as plain arrays."""
