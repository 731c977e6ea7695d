#!/bin/bash
# Installs the Debian packages that the tests and the benchmark need, if any are missing.
set -euo pipefail

packages=(
	iptables nftables iproute2 conntrack procps util-linux strace jq openssl socat curl
	# The runtimes, and the reference plugins to compare with.
	containernetworking-plugins containerd runc podman uidmap slirp4netns busybox-static
	# The agent's shared state.
	etcd-server etcd-client
	# A real server for the dhcp plugin.
	dnsmasq-base
	# What firewalld needs to run.
	dbus gir1.2-glib-2.0 gir1.2-nm-1.0 python3-dbus python3-gi python3-nftables python3-firewall
)
cache=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")/.cache

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }
installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
have_firewalld() { [[ -x $cache/firewalld/usr/sbin/firewalld ]]; }
have_docker() { [[ -x $cache/docker.io/usr/sbin/dockerd ]]; }

install_packages() (
	echo "Installing $*"
	# Debian starts a package's services, and enables them for the next boot. The tests run their own.
	# Its scripts do both through these programs, which they find on PATH.
	stubs=$(mktemp -d)
	trap 'rm -rf "$stubs"' EXIT
	for program in invoke-rc.d update-rc.d deb-systemd-invoke deb-systemd-helper; do
		ln -s /bin/true "$stubs/$program"
	done
	# Podman ships a network in /etc/cni/net.d, which this machine's own runtimes would pick up.
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		-o 'DPkg::Options::=--path-exclude=/etc/cni' -o 'DPkg::Options::=--path-exclude=/etc/cni/*' \
		-o "DPkg::Path=$stubs:/usr/sbin:/usr/bin:/sbin:/bin" "$@"
)

# Installing one of these would start it, and it would take over this machine's firewall.
unpack() ( # PACKAGE
	echo "Unpacking $1 into $cache/$1"
	mkdir -p "$cache"
	download=$(mktemp -d "$cache/download.XXXXXX")
	trap 'rm -rf "$download"' EXIT
	(cd "$download" && apt-get download -qq "$1" && dpkg -x "$1"_*.deb root)
	rm -rf "${cache:?}/$1"
	mv "$download/root" "$cache/$1"
)

if ! command -v apt-get >/dev/null; then
	echo "packages.sh: this needs Debian's apt-get. Elsewhere, install the equivalents of: ${packages[*]}" >&2
	exit 1
fi

missing=()
for package in "${packages[@]}"; do
	installed "$package" || missing+=("$package")
done
if ((${#missing[@]})) || ! have_firewalld || ! have_docker; then as_root apt-get update -qq; fi
if ((${#missing[@]})); then install_packages "${missing[@]}"; fi
have_firewalld || unpack firewalld
have_docker || unpack docker.io
