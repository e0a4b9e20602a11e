# Sourced by the other scripts, from the repository's root: makes .venv, with the pinned tools and
# the package in python/, and puts it on PATH. PYTHON chooses the interpreter for a new .venv.

if ! cmp -s scripts/requirements.txt .venv/requirements.txt; then
    if [ ! -x .venv/bin/pip ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
            echo "Python 3.10 or later is needed; set PYTHON to one" >&2
            exit 1
        }
        "${PYTHON:-python3}" -m venv .venv
    fi
    echo "Installing scripts/requirements.txt into .venv" >&2
    # PyTorch is several gigabytes, which uv installs far sooner than pip. But only pip reads pip's
    # settings, which may be the only way to an index.
    .venv/bin/python -m pip install --quiet --constraint scripts/requirements.txt uv
    .venv/bin/uv pip install --quiet --python .venv --requirement scripts/requirements.txt ||
        .venv/bin/python -m pip install --quiet --requirement scripts/requirements.txt
    cp scripts/requirements.txt .venv/requirements.txt
fi
for packages in .venv/lib/python*/site-packages; do
    # Another script's Python may be reading it.
    grep -qsxF "$PWD/python" "$packages/demitasse.pth" || echo "$PWD/python" > "$packages/demitasse.pth"
done

# uv leaves bytecode to the first import. Without it, each import of PyTorch takes many seconds.
unset PYTHONDONTWRITEBYTECODE
export PATH="$PWD/.venv/bin:$PATH"
# Unless the interpreter is named, PyO3 is compiled again whenever PATH changes.
export PYO3_PYTHON="$PWD/.venv/bin/python"
