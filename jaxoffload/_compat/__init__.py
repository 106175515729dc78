"""All that depends on a version of JAX, or on a name that JAX does not promise to keep."""
