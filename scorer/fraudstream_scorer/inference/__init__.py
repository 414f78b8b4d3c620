"""Every kind of model as plain arrays, so that serving needs no training library and loading runs no code."""
