"""Works out how many agents a card holds, and with which settings."""
