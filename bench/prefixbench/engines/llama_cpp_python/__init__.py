"""llama-cpp-python's server: one sequence, one request at a time, and counts only in its log."""
