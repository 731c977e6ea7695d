#!/bin/bash
# Usage: test-vm.sh [-v] [-run PATTERN] [PACKAGE...]
# Runs tests on Debian's packaged kernel, in an emulated machine that has no network device.
# With no pattern it runs the tests behind the build tag "vm", and those in test/vm/core.txt.
#
#   VM_DEADLINE  seconds after which the machine is stopped (default 3000)
#   VM_LOCK      a file that is locked while the machine runs (default .cache/vm.lock)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CGO_ENABLED=0 PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "test-vm.sh: $*" >&2
	exit 1
}

pattern='' packages=()
while (($#)); do
	case $1 in
	-v) export VERBOSE=1 ;;
	-run) pattern=${2:?-run needs a pattern} && shift ;;
	-run=*) pattern=${1#-run=} ;;
	-*) die "unknown flag $1: give -v, -run PATTERN or packages" ;;
	*) packages+=("$1") ;;
	esac
	shift
done
deadline=${VM_DEADLINE:-3000}
[[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, so this machine must be x86-64"
kernel=$(realpath -e .cache/linux-image-amd64) || die "no kernel: run scripts/packages.sh vm"
release=$(ls "$kernel/lib/modules")

# The guest sees this directory as /mnt, and can write nowhere else on this machine.
share=$(mktemp -d)
trap 'rm -rf "$share"' EXIT

# Done once for a kernel: its modules' index, and an image that the guest need not decompress.
prepare_kernel() {
	local image=$kernel/boot/vmlinuz-$release sectors payload
	depmod -b "$kernel" "$release"
	# The boot protocol's header has the setup code's size at 0x1f1, and the payload's offset at 0x248.
	sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$image")
	payload=$(od -An -tu4 -j $((0x248)) -N4 "$image")
	xz -dc --single-stream <(tail -c +$(((sectors + 1) * 512 + payload + 1)) "$image") >"$kernel/vmlinux.new"
	mv "$kernel/vmlinux.new" "$kernel/vmlinux"
}

make_initramfs() {
	local root=$share/initramfs
	mkdir -p "$root/bin"
	cp /bin/busybox "$root/bin/"
	cp test/vm/init.sh "$root/init"
	echo "$kernel/lib/modules" >"$root/modules.path"
	modprobe -C /dev/null -d "$kernel" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
		sed -n 's/^insmod \(.*\.ko\).*/\1/p' | awk '!seen[$0]++' | while read -r module; do
		cp "$module" "$root/"
		basename "$module"
	done >"$root/modules.order"
	(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$share/initramfs.cpio"
}

# Prints the names of a package's tests that run by default.
default_tests() { # DIRECTORY
	grep -lE '^//go:build (.* )?vm( |$)' "$1"/*_test.go | xargs -rd '\n' sed -n 's/^func \(Test[A-Za-z0-9_]*\)(t \*testing\.T).*/\1/p' || true
	awk -v dir="${1#"$PWD"/}" '$1 == dir {print $2}' test/vm/core.txt
}

# Builds each package's tests, and writes a line for it to the plan that test/vm/guest.sh reads.
build_tests() {
	local listing package dir run names name program count=0
	listing=$(go list -tags vm -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.Dir}}{{end}}' "${packages[@]:-./...}")
	# test/vm goes first: it needs a kernel that has loaded nothing yet.
	while read -r package dir; do
		run=$pattern
		if [[ -z $run ]]; then
			names=$(default_tests "$dir")
			[[ -n $names ]] || continue
			for name in $names; do
				grep -q "^func $name(" "$dir"/*_test.go || die "test/vm/core.txt names $name, which $dir lacks"
			done
			run="^(${names//$'\n'/|})\$"
		fi
		program=$((++count)).test
		go test -c -vet=off -tags vm -ldflags='-s -w' -o "$share/bin/$program" "$package"
		printf '%s\t%s\t%s\t%s\n' "$program" "$package" "$dir" "$run" >>"$share/plan"
	done < <(sed -n '\|/test/vm |p' <<<"$listing" && sed '\|/test/vm |d; /^$/d' <<<"$listing")
	((count)) || die "no test there is meant for the guest: choose some with -run"
	go build -trimpath -tags grpcnotrace -ldflags='-s -w' -o "$share/bin/" ./cmd/cleat ./cmd/cleatd
	go build -o "$share/bin/" cmd/test2json
}

# With fixed addresses (norandmaps), qemu translates a program once instead of at every start.
# The clock is the HPET: on a busy machine the guest misjudges the TSC's rate, by several times.
# With a thread for each CPU, qemu can keep a breakpoint that the kernel set while patching its own code, and the guest hangs.
boot() {
	timeout --foreground --kill-after 10 "$deadline" qemu-system-x86_64 \
		-nodefaults -no-user-config -no-reboot -display none -nic none \
		-accel tcg,thread=single,tb-size=1024 -smp 2 -m 3G -kernel "$kernel/vmlinux" -initrd "$share/initramfs.cpio" \
		-append 'console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off norandmaps cryptomgr.notests init_on_alloc=0 audit=0 rcupdate.rcu_expedited=1 tsc=unstable clocksource=hpet no_timer_check' \
		-serial "file:$share/console" -serial stdio \
		-virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
		-virtfs "local,path=$share,mount_tag=share,security_model=none" </dev/null
}

build_tests
cp test/vm/guest.sh "$share/"
realpath -m "${BED_K8S:-${XDG_CACHE_HOME:-$HOME/.cache}/cni-bed/k8s}" >"$share/kubernetes"
: >"$share/events.json"
exec 9>>"${VM_LOCK:-.cache/vm.lock}"
flock -n 9 || { echo "Waiting for another guest to end" && flock 9; }
[[ -f $kernel/vmlinux ]] || prepare_kernel
make_initramfs
echo "Booting Linux $release"
ended=0
boot || ended=$?
exec 9>&-

status=0
scripts/report.sh "$share/events.json" /dev/null || status=1
if [[ ! -s $share/status ]]; then
	tail -n 60 "$share/console" >&2
	((ended != 124)) || die "the guest was stopped after $deadline seconds (VM_DEADLINE)"
	die "the guest ended before its tests did"
fi
passed=$(jq -n '[inputs | select(.Action == "pass" and .Test)] | length' "$share/events.json")
if ((status || $(<"$share/status"))); then die "FAIL on Linux $release"; fi
((passed)) || die "no test matches $pattern"
echo "PASS: $passed tests and subtests on Linux $release"
