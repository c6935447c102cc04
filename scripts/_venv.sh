# Sourced by the other scripts, from the repository's root. Sets up .venv and enters it.

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-$(command -v python3 || command -v python || true)}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "Python 3.10 or newer is needed. If yours is not python3, set PYTHON to its path." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"

# when_changed NAME "FILES" COMMAND...: runs the command unless it has, with these very files.
when_changed() {
  local stamp=".venv/.done-$1" sum
  sum=$(find $2 -type f | sort | xargs cat | cksum)
  shift 2
  if [ "$(cat "$stamp" 2>/dev/null)" != "$sum" ]; then
    "$@"
    echo "$sum" >"$stamp"
  fi
}

install_tools() {
  python -m pip install --quiet "pip>=25.1"
  python -m pip install --quiet --no-compile --group dev
}

install_package() {
  echo "Installing into .venv and building the JupyterLab extension. This takes a few minutes."
  python -m pip install --quiet --editable ".[demo]"
}
FRONT_END="package.json package-lock.json schema src style"
