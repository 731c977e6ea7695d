#!/bin/bash
# Runs in the guest: the tests in /mnt/plan, a package at a time. Then it powers off.
set -u
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root TMPDIR=/var/tmp
export CLEAT_TEST_PROGRAMS=/var/tmp/bin CLEAT_TEST_SLOWDOWN=10 CLEAT_TEST_GUEST=1
BED_K8S=$(</mnt/kubernetes)
export BED_K8S

# What udev would do.
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
mkdir /dev/net /dev/pts
mknod -m 666 /dev/net/tun c 10 200
mount -t devpts devpts /dev/pts
ulimit -n 65536
cp -r /mnt/bin "$CLEAT_TEST_PROGRAMS"

status=0
while IFS=$'\t' read -r program package dir run; do
	start=$SECONDS verdict=ok
	(cd "$dir" && "$CLEAT_TEST_PROGRAMS/test2json" -p "$package" \
		"$CLEAT_TEST_PROGRAMS/$program" -test.v=test2json -test.timeout=20m -test.parallel=2 -test.run="$run" </dev/null >>/mnt/events.json) || verdict=FAIL status=1
	printf '%-4s\t%s\t%ds\n' "$verdict" "$package" $((SECONDS - start)) >/dev/ttyS1
done </mnt/plan
echo "$status" >/mnt/status
busybox poweroff -f
