"""cl.patch: finding a package's wrappers, and jitting them where they are."""
