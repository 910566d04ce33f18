"""Everything that reads a jaxpr or knows a JAX release."""
