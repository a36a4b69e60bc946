"""Pictures' regions: other programs' files, the store, the cache and extraction."""
