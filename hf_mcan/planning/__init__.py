"""What a run will do: the settings, the named recipes and families, and the resolver that joins them."""
