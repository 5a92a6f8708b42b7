"""Says where each uncached token went."""
