"""One module for each command, with `add_arguments(parser)` and `execute(args)`. Its docstring is the command's help.

A command imports what it needs inside `execute`, so that the others start quickly.
"""

# In the order of `--help`. A module that is not named here comes last.
ORDER = ("check", "record", "explain", "run", "simulate", "report", "proxy", "plan", "agent", "serve")
