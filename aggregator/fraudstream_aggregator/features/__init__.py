"""Feature definitions, and the kernels that compute them."""
