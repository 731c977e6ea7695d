#!/bin/bash
# Installs the Debian packages that the tests and the benchmark need, if any are missing.
# With the argument "vm", also qemu and the kernel that it boots.
set -euo pipefail

packages=(
	iptables nftables iproute2 conntrack procps util-linux strace jq openssl socat curl
	# The runtimes, and the reference plugins to compare with.
	containernetworking-plugins containerd runc podman uidmap slirp4netns busybox-static
	# The agent's shared state.
	etcd-server etcd-client
	# A real server for the dhcp plugin.
	dnsmasq-base
	# The init system that the units are for.
	systemd
	# What runs the RPM's scripts.
	rpm
	# What BIRD needs to run.
	libreadline8 libssh-gcrypt-4
	# What firewalld needs to run.
	dbus ipset gir1.2-glib-2.0 gir1.2-nm-1.0 python3-dbus python3-gi python3-nftables python3-firewall
)
# Installing one of these would start it, and it would take over this machine's firewall.
unpacked=(firewalld docker.io ufw)
# BGP routers to peer with. The two conflict with each other.
unpacked+=(bird bird2)
# For promtool, which tests the alerts.
unpacked+=(prometheus)
if [[ ${1-} == vm ]]; then
	packages+=(qemu-system-x86 kmod xz-utils ipvsadm)
	# Installing a kernel would change what this machine boots.
	unpacked+=(linux-image-amd64)
fi
cache=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")/.cache

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }
installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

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

unpack() ( # PACKAGE
	echo "Unpacking $1 into $cache/$1"
	mkdir -p "$cache"
	download=$(mktemp -d "$cache/download.XXXXXX")
	trap 'rm -rf "$download"' EXIT
	cd "$download"
	if [[ $1 == linux-image-* ]]; then
		# This package only names today's kernel.
		apt-get download -qq "$(apt-cache depends "$1" | awk '$1 == "Depends:" {print $2; exit}')"
	else
		apt-get download -qq "$1"
	fi
	dpkg -x ./*.deb root
	mv -T root "$cache/$1"
)

# Only containerd 2 calls STATUS, and Debian has it from release 14. Apt reads that release from this
# machine's mirror with lists of its own, so the machine's sources stay as they are.
unpack_containerd2() (
	echo "Unpacking containerd 2 into $cache/containerd2"
	mkdir -p "$cache" && download=$(mktemp -d "$cache/download.XXXXXX") || exit
	trap 'rm -rf "$download"' EXIT
	# shellcheck disable=SC2016 # These are apt's variables.
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
	own=(-qq -o "Dir::Etc::SourceList=$download/sources.list" -o "Dir::Etc::SourceParts=$download/none"
		-o "Dir::State::Lists=$download/lists" -o "Dir::Cache=$download" -o Acquire::Languages=none)
	cd "$download" && mkdir none lists &&
		echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror forky main" >sources.list &&
		apt-get "${own[@]}" update && apt-get "${own[@]}" download containerd/forky &&
		dpkg -x ./*.deb root && mv -T root "$cache/containerd2"
)

if ! command -v apt-get >/dev/null; then
	echo "packages.sh: this needs Debian's apt-get. Elsewhere, install the equivalents of: ${packages[*]}" >&2
	exit 1
fi

# A second run waits for the first, since apt would refuse it.
exec {lock}<"${BASH_SOURCE[0]}"
flock "$lock"

missing=()
for package in "${packages[@]}"; do
	installed "$package" || missing+=("$package")
done
absent=()
for package in "${unpacked[@]}"; do
	[[ -d $cache/$package ]] || absent+=("$package")
done
if ((${#missing[@]} + ${#absent[@]})) || [[ ! -d $cache/containerd2 ]]; then as_root apt-get update -qq; fi
if ((${#missing[@]})); then install_packages "${missing[@]}"; fi
for package in "${absent[@]}"; do unpack "$package"; done
if [[ ! -d $cache/containerd2 ]]; then unpack_containerd2 || echo "packages.sh: containerd 2 is not to be had; its test will be skipped" >&2; fi
