"""The one driver, the globalisations that methods share, and the one verdict."""
