#!/usr/bin/env bash
# Runs a command beside a throwaway Slurm cluster on loopback, then stops the cluster.
#   scripts/with_slurm.sh srun -n 4 python -m dgcn.train --graph synthetic
#   NODES=50 scripts/with_slurm.sh srun -N 50 python -m dgcn.doctor
# Needs root and Debian's slurmctld, slurmd, slurm-client and munge. Each node claims 32 CPUs and 4 GPUs, which are
# only names: they let job scripts be scheduled on any machine.
set -euo pipefail
PATH=$PATH:/usr/sbin

dir=$(mktemp -d /tmp/slurm.XXXXXX)
chmod 755 "$dir"
export SLURM_CONF=$dir/slurm.conf
daemons=()
nodes=${NODES:-1}

eventually() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.1
    done
    return 1
}
nodes_are_idle() { [[ $(timeout 5 sinfo --noheader --format=%t 2> /dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(timeout 5 squeue --noheader 2> /dev/null) ]]; }
stop() {
    set +e
    timeout 5 scancel --partition=main 2> /dev/null
    eventually queue_is_empty
    kill "${daemons[@]}" 2> /dev/null
    wait
    rm -rf "$dir"
}
trap stop EXIT

port=$((20000 + RANDOM % 10000))
while [[ -n $(ss -Htan "sport >= $port and sport <= $((port + nodes))") ]]; do port=$((port + nodes + 1)); done

mkdir "$dir/state" "$dir/spool"
for gpu in 0 1 2 3; do mknod "$dir/gpu$gpu" c 1 3; done # copies of /dev/null
echo "Name=gpu File=$dir/gpu[0-3]" > "$dir/gres.conf"
cat > "$SLURM_CONF" << CONF
ClusterName=local$port
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
SlurmUser=root
AuthInfo=socket=$dir/munge.sock
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
TreeWidth=100
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
MpiDefault=none
KillWait=10
ReturnToService=2
NodeName=n[1-$nodes] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[$((port + 1))-$((port + nodes))] CPUs=32 Gres=gpu:4 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF

(umask 077 && head -c 128 /dev/urandom > "$dir/munge.key")
munged --foreground --force --key-file="$dir/munge.key" --socket="$dir/munge.sock" \
    --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed" >> "$dir/log" 2>&1 &
daemons+=($!)
eventually test -S "$dir/munge.sock"
slurmctld -D >> "$dir/log" 2>&1 &
daemons+=($!)
for node in $(seq --format=n%g "$nodes"); do
    mkdir "$dir/spool/$node"
    slurmd -D -N "$node" >> "$dir/log" 2>&1 &
    daemons+=($!)
done
if ! eventually nodes_are_idle; then
    echo "error: the Slurm cluster did not start" >&2
    cat "$dir/log" >&2
    exit 1
fi
"$@"
