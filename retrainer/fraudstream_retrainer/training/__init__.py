"""Training sets, feature selection and model fitting."""
