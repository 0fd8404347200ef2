#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, and runs the demo outside the checkout.
# Arguments go to the demo, for example training.max_steps=2.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
url="git+file://$root@$(git -C "$root" rev-parse HEAD)"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$url"
for source in dist/*.whl "$url"; do
    echo "== pip install $source"
    venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$source"
    venv/bin/flashpipe train "$@"
    venv/bin/pip uninstall --quiet --yes hf_flashpipe
done
