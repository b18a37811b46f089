#!/bin/busybox sh
# A guest's first process. It lays a throw-away overlay over the host's read-only root, and runs
# /job/run there. /settings gives MODULES (the kernel's module folder on the host), INIT, and LAYER
# (whether there is a tree of further programs).
set -e
/bin/busybox --install -s /bin
. /settings
for module in /modules/*; do insmod "$module"; done

ninep=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /scratch /new
mount -t 9p -o $ninep,ro,cache=loose host /host
lower=/host
if $LAYER; then
    mkdir /layer
    mount -t 9p -o $ninep,ro,cache=loose layer /layer
    lower=/layer:/host
fi
mount -t tmpfs -o mode=755 tmpfs /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=$lower,upperdir=/scratch/upper,workdir=/scratch/work overlay /new
cd /new

modules=lib/modules/$(uname -r)
mkdir -p job "$modules"
mount -t 9p -o $ninep job job
mount -o bind "/host$MODULES" "$modules"
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tracefs tracefs sys/kernel/tracing
mount -t bpf bpf sys/fs/bpf
mount -t tmpfs -o mode=755 tmpfs run
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
cp /bin/busybox run/busybox
hostname guest
ip link set lo up

[ "$INIT" = systemd ] || exec switch_root /new /bin/bash /job/run
echo guest >etc/hostname
mkdir -p run/systemd/system
cat >run/systemd/system/job.service <<UNIT
[Unit]
DefaultDependencies=no
[Service]
TasksMax=infinity
ExecStart=/bin/bash /job/run
UNIT
exec switch_root /new /lib/systemd/systemd --unit=job.service
