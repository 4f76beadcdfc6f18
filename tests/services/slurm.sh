#!/bin/bash
# A one-node SLURM with its state in the current folder, until standard input closes.
# Its daemons bind every interface, so it must run under `unshare --net --uts`.
set -eu
[ "$(readlink /proc/self/ns/net)" != "$(readlink "/proc/$PPID/ns/net")" ] || { echo "not isolated"; exit 1; }
ip link set lo up
# An address to stand for the node's own, with all routes leading back to it.
ip address add 10.77.0.1/32 dev lo
ip route add default dev lo src 10.77.0.1
hostname localhost
mkdir state spool
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$PWD/munge.sock
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=10
NodeName=localhost CPUs=4 RealMemory=32000
PartitionName=open Nodes=localhost Default=YES State=UP
PartitionName=closed Nodes=localhost State=DOWN
END
mungekey --create --keyfile munge.key
trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file munge.key --socket "$PWD/munge.sock" --pid-file munged.pid --seed-file seed &
until [ -S munge.sock ]; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D &
touch started
read -r _ || true
