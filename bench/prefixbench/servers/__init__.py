"""Live servers: launching or attaching, checks, cold starts, replicas and routers."""
