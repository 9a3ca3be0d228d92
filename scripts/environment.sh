# Source this from the repository root. It creates .venv, installs "$1" at the locked versions, and activates it.
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # pip compiles no bytecode here, so every process would recompile torch
install_key="$1 $(cat pyproject.toml constraints.txt | cksum)"
if ! grep -qsxF "$install_key" .venv/installed; then
  # Without build isolation, source distributions are built by the locked setuptools too.
  pip install --quiet --constraint constraints.txt pip setuptools
  pip install --quiet --no-compile --no-build-isolation --constraint constraints.txt --editable "$1"
  echo "$install_key" >> .venv/installed
fi
