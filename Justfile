set positional-arguments

# List the recipes
default:
    @just --list

# Train an entry: just train pi05_libero --exp-name x
train *args:
    ./run train "$@"

# Train the demo
demo:
    ./run train demo --exp-name first

# Run the tests
test *args:
    ./run pytest "$@"

# Refresh the snapshots of the entries
snapshot:
    ./run trainbook snapshot

# Write docs/reference.md from the docstrings
reference:
    ./run python scripts/reference.py > docs/reference.md

# Format the code, and fix what ruff can
format:
    ./run ruff check --fix .
    ./run ruff format .

# Run all that CI runs
ci:
    .ci/run

# Time the training step on this machine's device
benchmark *args:
    ./run python benchmarks/step.py "$@"

# Pin every dependency again, keeping the pins that still fit
pin *args:
    ./run uv pip compile pyproject.toml --extra all --extra dev --extra jax-cuda --extra sim-tests --universal --python-version 3.11 --no-annotate --no-header --quiet --output-file constraints.txt "$@"
