# Sourced by the other scripts, from the repository's root. Creates .venv and enters it, and
# defines the functions that install into it. Each of those does nothing while it is up to date.

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-$(command -v python3 || command -v python || true)}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "Python 3.10 or newer is needed. If yours is not python3, set PYTHON to its path." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"

# Without bytecode on disk, every new process would compile its imports again.
unset PYTHONDONTWRITEBYTECODE

# The development tools. Their bytecode is compiled on first import, since most is never used.
install_tools() {
  is_current tools pyproject.toml && return
  python -m pip install --quiet "pip>=25.1"
  python -m pip install --quiet --no-compile --group dev
  mark_current tools pyproject.toml
}

# The package in editable mode, and a current build of the JupyterLab extension.
install_package() {
  local manifests=(pyproject.toml package.json package-lock.json)
  local sources=(schema src style tsconfig.json)
  local installed=.venv/share/jupyter/labextensions/jupyterlab-jobs
  if is_current package "${manifests[@]}" && is_current extension "${sources[@]}"; then
    return
  elif is_current package "${manifests[@]}" && [ -e .venv/.done-tools ]; then
    npm run --silent build:prod
  else
    echo "Installing into .venv and building the JupyterLab extension. This takes a few minutes."
    rm -rf "$installed"
    python -m pip install --quiet --no-compile --editable ".[demo]"
    mark_current package "${manifests[@]}"
  fi
  # pip installs a copy. With a link, JupyterLab serves whatever `npm run build` made last.
  rm -rf "$installed"
  ln -s "$PWD/jupyterlab_jobs/labextension" "$installed"
  mark_current extension "${sources[@]}"
}

install_ui_tests() {
  is_current ui-tests ui-tests/package-lock.json && return
  npm ci --prefix ui-tests --no-audit --no-fund
  mark_current ui-tests ui-tests/package-lock.json
}

# is_current NAME PATH...: whether these files are as they were at `mark_current NAME`.
is_current() { [ "$(cat ".venv/.done-$1" 2>/dev/null)" = "$(checksum "${@:2}")" ]; }
mark_current() { checksum "${@:2}" >".venv/.done-$1"; }
checksum() { find "$@" -type f | sort | xargs cat | cksum; }
