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
    .venv/bin/python -m pip install --quiet --requirement scripts/requirements.txt
    cp scripts/requirements.txt .venv/requirements.txt
fi
for packages in .venv/lib/python*/site-packages; do
    echo "$PWD/python" > "$packages/demitasse.pth"
done

export PATH="$PWD/.venv/bin:$PATH"
# Unless the interpreter is named, PyO3 is compiled again whenever PATH changes.
export PYO3_PYTHON="$PWD/.venv/bin/python"
