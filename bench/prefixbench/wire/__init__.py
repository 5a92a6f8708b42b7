"""What travels between a client and a server, in each of the three APIs."""
