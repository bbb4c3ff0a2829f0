#!/usr/bin/env bash
# Puts a working Quarto at .tools/quarto: from conda-forge if micromamba is here, else from Quarto's own release.
set -euo pipefail
tools="$(cd "$(dirname "$0")/../.." && pwd)/.tools"
mkdir -p "$tools"
if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$tools/quarto-env" --channel conda-forge quarto=1.9
    command="micromamba run --prefix '$tools/quarto-env' quarto"
else
    python3 -m venv "$tools/quarto-venv"
    "$tools/quarto-venv/bin/pip" install --quiet 'quarto-cli>=1.9,<1.10'
    command="'$tools/quarto-venv/bin/quarto'"
fi
printf '#!/bin/sh\nexec %s "$@"\n' "$command" >"$tools/quarto"
chmod +x "$tools/quarto"
