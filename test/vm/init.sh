#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. Its root is the host's, read-only, under a layer in memory.
set -eu
/bin/busybox --install -s /bin
export PATH=/bin
while read -r module; do insmod "/$module"; done </modules.order

mkdir -p /host /layer /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose root /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs -o mode=755 run /new/run
mount -t tmpfs tmp /new/var/tmp
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 share /new/mnt

# The kernel runs modprobe from the new root. It must find this kernel's modules, and none of the host's rules.
mkdir -p /new/usr/lib/modules /new/etc/modprobe.d
mount --bind "/host$(cat /modules.path)" /new/usr/lib/modules
mount -t tmpfs rules /new/etc/modprobe.d

exec switch_root /new /bin/bash /mnt/guest.sh
