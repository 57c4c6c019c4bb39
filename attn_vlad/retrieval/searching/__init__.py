"""From a query to its matches: the nearest descriptors, then patch by patch."""
