#!/usr/bin/env bash
# Installs gpumuster as users do, from a built wheel and from a git URL, into an empty venv outside the checkout,
# and runs a job with each. It needs a package index, which is why pytest does not run it.
# The git URL gives the last commit, and the wheel the files as they are now.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
PATH=$work/venv/bin:$PATH
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$checkout/pyproject.toml")
echo 'nodes: [{name: "n[1-2]", gpus: 2}]' >cluster.yaml
mkdir job
cat >job/rank.py <<'PYTHON'
import os
print("rank {RANK} of {WORLD_SIZE} on {MUSTER_NODE}:{MUSTER_GPUS}".format_map(os.environ))
PYTHON

expect() {
    if [[ $2 != "$3" ]]; then
        printf '%s: expected\n%s\nbut got\n%s\n' "$1" "$2" "$3" >&2
        exit 1
    fi
}

check() {
    package=$(python -c 'import gpumuster; print(*gpumuster.__path__)')
    expect "the package's place" "$(python -c 'import site; print(site.getsitepackages()[0])')/gpumuster" "$package"
    expect py.typed "$package/py.typed" "$(find "$package" -name py.typed)"
    expect --version "muster $version" "$(muster --version)"
    expect 'python -m' "muster $version" "$(python -m gpumuster --version)"
    expect completion 'complete -F _muster muster' "$(eval "$(muster completion bash)" && complete -p muster)"
    muster schema cluster | python -m json.tool >/dev/null
    said=$(cd job && timeout 120 muster run --ranks 4 --local ../cluster.yaml -- python rank.py)
    expect run "$(printf 'rank %s of 4 on %s\n' 0 n1:0 1 n1:1 2 n2:0 3 n2:1)" "$(grep -o 'rank . of .*' <<<"$said" | sort)"
    echo "installs: $1 works"
}

pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
pip install --quiet --no-compile dist/gpumuster-*.whl
check 'the wheel'

# The dependencies stay: the wheel has shown that those it declares are enough.
pip uninstall --quiet --yes gpumuster
pip install --quiet --no-compile "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
check 'the git URL'
