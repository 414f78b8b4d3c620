"""The reasons of an alert: SHAP values, and their wording."""
