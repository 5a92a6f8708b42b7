#!/bin/sh
# Starts llamacpp for the benchmark. Takes the options of `prefixbench serve`.
set -e
root=$(dirname "$0")/..
make --silent -C "$root" setup
exec "$root/.venv/bin/prefixbench" serve llamacpp "$@"
