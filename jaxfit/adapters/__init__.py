"""Other doors to the engine: scipy's signature, tables and xarray. No numerics."""
