"""The functions of the Python API that join several layers."""
