# shellcheck shell=sh
# How the install-*-tools scripts, which source this file, put a program in .tools/bin.

scripts=$(cd "$(dirname "$0")" && pwd)
tools=$(dirname "$scripts")/.tools
releases=${HASHICORP_RELEASES:-https://releases.hashicorp.com}

say() { echo "$*" >&2; }

# Whether program $1 runs, and reports version $oldest or later, in the $series if there is one.
suitable() {
    found=$("$1" version 2>/dev/null | sed -n '1s/^[A-Za-z]* v\([0-9.]*\).*/\1/p')
    [ -n "$found" ] && [ "$(printf '%s\n' "$oldest" "$found" | sort -V | head -n 1)" = "$oldest" ] &&
        { [ -z "$series" ] || [ "${found%.*}" = "$series" ]; }
}

sha256() {
    if command -v sha256sum >/dev/null; then sha256sum "$1"; else shasum -a 256 "$1"; fi
}

from_conda_forge() {
    command -v micromamba >/dev/null || return 1
    say "Installing $name $version from conda-forge into $tools/$program_name"
    micromamba create --quiet --yes --prefix "$tools/$program_name" \
        --override-channels --channel conda-forge "$name=$version" >&2
}

# Fetches $archive from URL $1 into $folder, and checks it against the list of sums named $2.
download() {
    folder=$tools/$program_name
    say "Installing $name $version from $1 into $folder"
    mkdir -p "$folder/bin"
    curl -fsSL -o "$folder/$archive" "$1/$archive"
    curl -fsSL -o "$folder/sums" "$1/$2"
    if ! grep -Fqx "$(cd "$folder" && sha256 "$archive")" "$folder/sums"; then
        say "$archive does not match its published checksum"
        exit 1
    fi
    rm "$folder/sums"
}

from_hashicorp() {
    case $(uname -m) in
    x86_64) arch=amd64 ;;
    aarch64) arch=arm64 ;;
    *) arch=$(uname -m) ;;
    esac
    platform=$(uname -s | tr '[:upper:]' '[:lower:]')_$arch
    # Consul 1.7 predates Apple silicon.
    [ "$name $platform" != "consul darwin_arm64" ] || version=1.20.6
    archive=${name}_${version}_$platform.zip
    "$scripts/install-packages" unzip
    download "$releases/$name/$version" "${name}_${version}_SHA256SUMS"
    unzip -qo "$folder/$archive" "$name" -d "$folder/bin"
    rm "$folder/$archive"
}

# Usage: provide NAME OLDEST_SUITABLE_VERSION VERSION_TO_INSTALL [SERIES]
# With a series, such as 1.6, the program is called NAME-SERIES.
provide() {
    name=$1 oldest=$2 version=$3 series=${4:-}
    program_name=$name${series:+-$series}
    link=$tools/bin/$program_name
    ! suitable "$link" || return 0
    rm -f "$link"
    if program=$(command -v "$program_name") && suitable "$program"; then
        say "Using $program"
    else
        rm -rf "${tools:?}/$program_name"
        from_conda_forge || from_hashicorp
        program=../$program_name/bin/$name
    fi
    mkdir -p "$tools/bin"
    ln -s "$program" "$link"
    suitable "$link" || { say "$link does not run on this machine"; exit 1; }
}

traefik_from_github() {
    platform=$(uname -sm | sed 's/Linux /linux_/; s/Darwin /darwin_/; s/x86_64/amd64/; s/aarch64/arm64/')
    archive=traefik_v${version}_$platform.tar.gz
    download "https://github.com/traefik/traefik/releases/download/v$version" "traefik_v${version}_checksums.txt"
    tar -xzf "$folder/$archive" -C "$folder/bin" traefik
    rm "$folder/$archive"
}

is_wanted_traefik() {
    "$1" version 2>/dev/null | grep -qx "Version: *$version"
}

provide_traefik() {
    name=traefik program_name=traefik version=3.7.1
    link=$tools/bin/$name
    ! is_wanted_traefik "$link" || return 0
    mkdir -p "$tools/bin"
    if program=$(command -v "$name") && is_wanted_traefik "$program"; then
        say "Using $program"
    else
        rm -rf "${tools:?}/$name"
        program=../$name/bin/$name
        from_conda_forge || traefik_from_github
    fi
    ln -sf "$program" "$link"
    is_wanted_traefik "$link" || { say "$link does not run on this machine"; exit 1; }
}

provide_consul() { provide consul 1.7.3 1.7.3; }

# Usage: pip_install NAME VERSION
# Installs a package into a Python environment of its own.
pip_install() {
    name=$1 version=$2 folder=$tools/$1
    say "Installing $name $version from PyPI into $folder"
    "$scripts/install-packages" python3
    # Debian ships the module that gives an environment its pip separately.
    python3 -c 'import ensurepip' 2>/dev/null || "$scripts/install-packages" python3-venv
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet "$name==$version" >&2
    mkdir -p "$tools/bin"
}

# Usage: from_pypi NAME VERSION
from_pypi() {
    link=$tools/bin/$1
    ! "$link" --version 2>/dev/null | grep -Fqw "$2" || return 0
    pip_install "$1" "$2"
    ln -sf "../$1/bin/$1" "$link"
}

# Usage: from_debian COMMAND...
# Runs a command in a scratch folder beside $tools/$name/bin, where it may call unpack.
from_debian() (
    command -v apt-get >/dev/null || exit 1
    say "Unpacking the system's $name package into $tools/$name"
    mkdir -p "$tools/$name/bin" "$tools/$name/apt/partial" && cd "$tools/$name/apt" || exit 1
    local_apt update && "$@" && rm -rf "$PWD"
)

local_apt() { apt-get -qq -o Dir::State::Lists="$PWD" -o Dir::Cache="$PWD" "$@"; }

# Installing a server's package would start a service.
unpack() { local_apt download "$1" && dpkg-deb -x "$1"_*.deb .; }

# Usage: provide_proxy NAME [VERSION_ON_CONDA_FORGE]
# A function unpack_NAME must take the program out of Debian's package.
provide_proxy() {
    name=$1 program_name=$1 version=${2:-} link=$tools/bin/$1
    [ ! -x "$link" ] || return 0
    rm -rf "${tools:?}/$name" "$link"
    mkdir -p "$tools/bin"
    if [ -n "$version" ] && from_conda_forge; then
        program=../$name/bin/$name
        # nginx's bin/ holds a wrapper, which does not work through a link.
        [ ! -x "$tools/$name/sbin/$name" ] || program=../$name/sbin/$name
    # Some systems keep servers in /usr/sbin, off a user's PATH.
    elif program=$(PATH=$PATH:/usr/sbin command -v "$name"); then
        say "Using $program"
    elif from_debian "unpack_$name"; then
        program=../$name/bin/$name
    else
        "$scripts/install-packages" "$name"
        program=$(PATH=$PATH:/usr/sbin command -v "$name")
    fi
    ln -s "$program" "$link"
}

unpack_nginx() { unpack nginx && mv usr/sbin/nginx ../bin; }

provide_nginx() { provide_proxy nginx 1.31.1; }

# Takes $program_name out of package $name, together with the libraries that the system lacks.
unpack_with_libraries() {
    mkdir -p archives/partial ../lib &&
        local_apt -o Debug::NoLocking=1 install --download-only --no-install-recommends "$name" || return 1
    for archive in archives/*.deb; do dpkg-deb -x "$archive" . || return 1; done
    find . -name 'lib*.so.*' -exec cp -P {} ../lib \;
    mv usr/*bin/"$program_name" ../lib || return 1
    cat >"../bin/$program_name" <<SCRIPT
#!/bin/sh
lib=\$(dirname "\$(readlink -f "\$0")")/../lib
LD_LIBRARY_PATH=\$lib exec "\$lib/$program_name" "\$@"
SCRIPT
    chmod +x "../bin/$program_name"
}

# Usage: provide_packaged PROGRAM PACKAGE
provide_packaged() {
    program_name=$1 name=$2 link=$tools/bin/$1
    [ ! -x "$link" ] || return 0
    mkdir -p "$tools/bin"
    if program=$(PATH=$PATH:/usr/sbin command -v "$program_name"); then
        say "Using $program"
    elif from_debian unpack_with_libraries; then
        program=../$name/bin/$program_name
    else
        "$scripts/install-packages" "$name"
        program=$(PATH=$PATH:/usr/sbin command -v "$program_name")
    fi
    ln -sf "$program" "$link"
}

provide_knot() { provide_packaged knotd knot; }
