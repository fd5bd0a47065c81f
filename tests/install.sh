# shellcheck shell=bash
# Functions that install the tests' programs. tests/run and .ci/run source this file.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/vipd-lab
KUBERNETES_VERSION=1.34.3
export PATH=$PATH:/usr/sbin:/sbin:$CACHE/bin

say() { printf '==> %s\n' "$*" >&2; }

# have NEED: a need is a program's name, or a file's absolute path.
have() {
    if [[ $1 == /* ]]; then [[ -e $1 ]]; else command -v "$1" >/dev/null; fi
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

can_be_root() {
    ((EUID == 0)) || { have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; }
}

# install_debian NEED=PACKAGE...: installs the package of each missing need, if it can.
install_debian() {
    local pair packages=()
    for pair; do have "${pair%=*}" || packages+=("${pair#*=}"); done
    ((${#packages[@]})) || return 0
    if ! have apt-get; then
        say "Missing, by their Debian names: ${packages[*]}"
    elif can_be_root; then
        say "Installing from Debian, without starting their services: ${packages[*]}"
        apt_install_quietly "${packages[@]}"
    else
        say "Not root, so not installing: apt-get install ${packages[*]}"
        unpack_etcd "${packages[@]}"
    fi
}

# Debian starts and enables a server when it installs one. The labs start their own.
apt_install_quietly() (
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'as_root rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
    fi
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    as_root "${apt[@]}" update || say "apt-get update failed, so the lists may be old"
    mapfile -t new < <(apt-get --simulate install --no-install-recommends "$@" | awk '$1 == "Inst" && $3 !~ /^\[/ {print $2}')
    as_root "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null || exit
    if have systemctl && ((${#new[@]})); then
        dpkg -L "${new[@]}" | sed -n 's|.*/systemd/system/\([^/@]*\.service\)$|\1|p' | while read -r unit; do
            as_root systemctl --quiet disable "$unit" || true
        done
    fi
)

# etcd needs no library of its own, so it runs from the cache just as well.
unpack_etcd() (
    mkdir -p "$CACHE/bin" "$CACHE/debian" && cd "$CACHE/debian" || exit
    for package; do
        [[ $package == etcd-* ]] || continue
        say "Unpacking $package into $CACHE"
        apt-get -qq download "$package" && dpkg-deb -x "$package"_*.deb . && ln -sf "$PWD"/usr/bin/etcd* ../bin/
    done
)

# install_conda NAME SPEC...: makes the environment $CACHE/NAME from conda-forge.
install_conda() {
    local prefix=$CACHE/$1
    shift
    have micromamba || return 1
    say "Installing from conda-forge into $prefix: $*"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
}

# install_tool PROGRAM PACKAGE: from PATH, else conda-forge.
install_tool() {
    have "$1" || { install_conda "$1" "$2" && mkdir -p "$CACHE/bin" && ln -sf "$CACHE/$1/bin/$1" "$CACHE/bin/"; }
}

# install_kubernetes PROGRAM...: from PATH, else conda-forge, else the official release.
install_kubernetes() {
    local program url
    mkdir -p "$CACHE/bin"
    for program; do
        have "$program" && continue
        local unpacked=$CACHE/kubernetes/bin/$program
        if [[ -x $unpacked ]] || install_conda kubernetes kubernetes-{server,node,client}"=${KUBERNETES_VERSION%.*}"; then
            ln -sf "$unpacked" "$CACHE/bin/"
            continue
        fi
        url=https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')/$program
        say "Downloading $url"
        curl --fail --silent --show-error --location --output "$CACHE/download" "$url" &&
            echo "$(curl --fail --silent --show-error --location "$url.sha256")  $CACHE/download" | sha256sum --check --quiet &&
            chmod +x "$CACHE/download" && mv "$CACHE/download" "$CACHE/bin/$program" || return
    done
}

# install_openstack: unpacks Debian 12's OVN, Keystone and Neutron, and whatever of theirs this machine lacks, into
# $CACHE/openstack. No package script runs, so there is no service to start or enable, and it takes seconds.
install_openstack() (
    [[ ! -d $CACHE/openstack ]] || exit 0
    mkdir -p "$CACHE" && draft=$(mktemp -d "$CACHE/openstack.XXXXXX") || exit
    trap 'rm -rf "$draft"' EXIT
    say "Unpacking OVN, Keystone and Neutron from Debian into $CACHE/openstack"
    mkdir -p "$draft"/{lists,archives}/partial "$draft/root"
    # With lists and archives of its own, it neither waits for another apt nor changes anything.
    apt=(apt-get -qq -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
    apt+=(-o "Dir::State::lists=$draft/lists" -o "Dir::Cache=$draft" -o Dir::Cache::archives=archives)
    "${apt[@]}" update && "${apt[@]}" install --yes --download-only --no-install-recommends --reinstall \
        ovn-central ovn-host ovn-common openvswitch-switch openvswitch-common mariadb-server-core \
        python3-keystone python3-neutron python3-pymysql ethtool iputils-ping >/dev/null || exit
    for package in "$draft"/archives/*.deb; do dpkg-deb --extract "$package" "$draft/root" || exit; done
    # A link such as Babel's to its locales means the unpacked file.
    find "$draft/root" -type l -lname '/*' | while read -r link; do
        target=$draft/root$(readlink "$link")
        [[ ! -e $target ]] || ln -sfnr "$target" "$link"
    done
    mv --no-target-directory "$draft/root" "$CACHE/openstack"
)

# install_vm: builds the virtual machine's kernel and disk, and exports their directory as LAB_VM. It is named after
# the files in tests/vm/disk, so a change to one of them builds it again.
install_vm() {
    LAB_VM=$CACHE/vm/$(find tests/vm/disk -type f -exec sha256sum {} + | LC_ALL=C sort | sha256sum | cut -c-12)
    export LAB_VM
    [[ ! -d $LAB_VM ]] || return 0
    say "Building the virtual machine from Debian's packages into $LAB_VM"
    rm -rf "$CACHE/vm" && mkdir -p "$LAB_VM.draft" &&
        tests/vm/disk/build "$LAB_VM.draft" && mv --no-target-directory "$LAB_VM.draft" "$LAB_VM"
}
